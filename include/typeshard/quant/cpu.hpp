// The CPU's product with a quantised weight: chooses the kernel, and shares the work among a rank's threads.
#pragma once

#include <concepts>

#include "typeshard/backend/cpu/kernels.hpp"
#include "typeshard/quant/cpu_tiles.hpp"
#include "typeshard/runtime/array.hpp"

namespace typeshard::detail {
namespace quant {

// What the CPU has made of a product's `a`, for the next product with the same, such as K's after Q's.
struct Prepared : Erased {
  // Which array that is, if it is one.
  Index serial = -1;
  // Of the weight that it was made for.
  Encoding encoding{};
  Ref<Storage> groups;
};

}  // namespace quant

namespace cpu {

struct PanelKernel {
  void (*run)(const PanelProduct*);
  Index tile_rows;
  decltype(PanelProduct::unpack) unpack = nullptr;
};

// What `dispatch_on` would call for vectors of so many bytes.
template <int Bytes, class Kernel, class... Args>
constexpr auto kernel_of_width() {
#ifdef __x86_64__
  if constexpr (Bytes == 64) return run_avx512<Kernel, Args...>;
  if constexpr (Bytes == 32) return run_avx2<Kernel, Args...>;
#endif
  if constexpr (Bytes == 16) return run_baseline<Kernel, Args...>;
}

// x86-64's baseline has only the kernel for one row, which it repeats.
template <int Bytes, class ForOne, class ForMany = typename ForOne::ForMany>
PanelKernel panel_kernel([[maybe_unused]] bool is_one_row) {
  if constexpr (vector_registers(Bytes) * Bytes > 256) {
    if (!is_one_row) {
      return {kernel_of_width<Bytes, MultiplyPanels<ForMany, false>, const PanelProduct*>(), panel_tile_rows(Bytes),
              kernel_of_width<Bytes, ForOne, const quant::Panels*, const std::byte*, void*, Index>()};
    }
  }
  return {kernel_of_width<Bytes, MultiplyPanels<ForOne, true>, const PanelProduct*>(), 1};
}

template <class Dots, int Bits, bool HasTable = false>
PanelKernel integer_kernel(bool is_one_row) {
  using Packed = PackedCodes<Dots, Bits, HasTable>;
  // Once they are unpacked, codes of any width are alike to most instruction sets.
  constexpr int width = Bits != 6 && Dots::is_unsigned(8) ? 8 : Packed::code_bits;
  return panel_kernel<sizeof(typename Dots::Words), IntegerCodes<Dots, Packed>,
                      IntegerCodes<Dots, PackedCodes<Dots, 8>, width>>(is_one_row);
}

template <class Dots>
PanelKernel panel_kernel(const quant::Encoding& e, bool is_one_row) {
  using quant::Codes;
  constexpr int bytes = sizeof(typename Dots::Words);
  if (e.codes == Codes::e4m3) return panel_kernel<bytes, FloatCodes<Codes::e4m3, 8>>(is_one_row);
  if (e.codes == Codes::f16) return panel_kernel<bytes, FloatCodes<Codes::f16, 16>>(is_one_row);
  if (e.codes == Codes::bf16) return panel_kernel<bytes, FloatCodes<Codes::bf16, 16>>(is_one_row);
  if (e.codes == Codes::f32) return panel_kernel<bytes, FloatCodes<Codes::f32, 32>>(is_one_row);
  if (e.codes == Codes::table) return integer_kernel<Dots, 4, true>(is_one_row);
  if (e.bits == 4) return integer_kernel<Dots, 4>(is_one_row);
  if (e.bits == 5) return integer_kernel<Dots, 5>(is_one_row);
  return e.bits == 6 ? integer_kernel<Dots, 6>(is_one_row) : integer_kernel<Dots, 8>(is_one_row);
}

// A template, so that only a program that multiplies compiles the kernels.
template <class = void>
[[gnu::noinline]] PanelKernel panel_kernel_for([[maybe_unused]] ByteDots dots, const quant::Encoding& e,
                                               bool is_one_row) {
#ifdef __x86_64__
  if (dots == ByteDots::avx512_vnni) return panel_kernel<Avx512VnniDots>(e, is_one_row);
  if (dots == ByteDots::avx_vnni) return panel_kernel<AvxVnniDots>(e, is_one_row);
  if (dots == ByteDots::avx2) return panel_kernel<Avx2Dots>(e, is_one_row);
#elif defined(__aarch64__)
  if (dots == ByteDots::arm_dotprod) return panel_kernel<ArmDots>(e, is_one_row);
#endif
  return panel_kernel<PortableDots>(e, is_one_row);
}

inline ByteDots best_byte_dots() {
  static const ByteDots dots = byte_dots_for(best_isa());
  return dots;
}

// How a product is shared among threads, and its workspace, which does not include the activations.
struct PanelPlan {
  // Of the activations that are rounded at once.
  static constexpr Index block_bytes = Index{2} << 20;
  // Up to so many rows, unpacking and a whole tile would take longer.
  static constexpr Index few_rows = 3;

  template <Floating X>
  explicit PanelPlan(const quant::Product<X>& p)
      : row_bytes(p.b.groups * (p.b.encoding.is_integer() ? Index{sizeof(RoundedGroup)} : Index{sizeof(PlainGroup)})),
        rows(p.m <= few_rows ? p.m : even_block(p.m, max(64, block_bytes / row_bytes), 8)),
        columns(p.n * p.m * p.k < 16 * least_share ? p.n : ceil_div(p.n, Index{32} * team_size()) * 32),
        unpacked((p.m > few_rows ? 2 * p.b.groups : 0) * (p.b.encoding.is_integer()
                                                              ? Index{sizeof(UnpackedGroup<8>)}
                                                              : Index{sizeof(UnpackedGroup<quant::group_values>)})),
        sums(shares(p.n) * unpacked),
        bytes(sums + (Half<X> ? rows * p.n * 4 : 0)) {}

  Index shares(Index n) const { return ceil_div(n, columns); }

  Index row_bytes;
  // Of a block, and of a thread's share.
  Index rows, columns;
  // The bytes of each thread's tile, which come first.
  Index unpacked;
  Index sums, bytes;
};

template <Floating X>
void multiply_panels(Rank& rank, const quant::Product<X>& p, ByteDots dots, const CallSite& site) {
  const PanelPlan plan(p);
  const Workspace memory(rank, plan.bytes, site);
  std::byte* workspace = memory.data();
  const auto kind = [](const quant::Encoding& e) { return e.is_integer() ? 2 * e.zero + int{e.has_halves()} : -1; };
  quant::Prepared own, &prepared = p.prepared != nullptr && plan.rows >= p.m ? *p.prepared : own;
  const bool is_prepared = prepared.groups && kind(prepared.encoding) == kind(p.b.encoding);
  if (!is_prepared) prepared.groups = make_storage(rank, plan.rows * plan.row_bytes, site);
  prepared.encoding = p.b.encoding;
  const PanelKernel kernel = panel_kernel_for<>(dots, p.b.encoding, p.m <= PanelPlan::few_rows);
  for (Index row = 0; row < p.m; row += plan.rows) {
    const PrepareRows<X> a{p.b, p.a + row * p.k,  min(plan.rows, p.m - row),
                           p.k, kernel.tile_rows, prepared.groups->block.data};
    in_parallel(is_prepared ? 0 : ceil_div(a.rows, a.tile_rows), ceil_div(least_share, a.tile_rows * p.k),
                [&](Index begin, Index end) { dispatch<PrepareRows<X>>(&a, begin, end); });
    in_parallel(plan.shares(p.n), 1, [&](Index share, Index next) {
      const Index begin = share * plan.columns, end = min(next * plan.columns, p.n);
      X* c = p.c + row * p.stride + begin;
      const PanelProduct part{
          p.b,
          p.first_row + begin,
          p.first_row + end,
          a.out,
          a.rows,
          p.bias != nullptr ? p.bias + begin : nullptr,
          Half<X> ? reinterpret_cast<float*>(workspace + plan.sums) + begin : reinterpret_cast<float*>(c),
          Half<X> ? p.n : p.stride,
          kernel.unpack,
          workspace + share * plan.unpacked};
      kernel.run(&part);
      if constexpr (Half<X>)
        copy_block(best_isa(), a.rows, end - begin, static_cast<const float*>(part.c), p.n, c, p.stride);
      const std::byte* first = p.b.panel_of(part.begin);
      read_ahead.note(first, p.b.panel_of(part.end - 1) + p.b.panel_bytes - first);
    });
  }
}

}  // namespace cpu

template <Floating X>
void quantized_mm(Cpu /*device*/, Rank& rank, const quant::Product<X>& p, const CallSite& site) {
  if constexpr (cpu::is_host_pass) cpu::multiply_panels(rank, p, cpu::best_byte_dots(), site);
}

}  // namespace typeshard::detail
