// The CPU's product with a quantised weight: chooses the kernel, and shares the work among a rank's threads.
#pragma once

#include <concepts>

#include "typeshard/backend/cpu/kernels.hpp"
#include "typeshard/quant/cpu_tiles.hpp"
#include "typeshard/runtime/rank.hpp"

namespace typeshard::detail {
namespace cpu {

struct PanelKernel {
  void (*run)(const PanelProduct*);
  Index tile_rows;
};

// x86-64's baseline has only the kernel for one row, which it repeats.
template <class Codes, int Bytes>
PanelKernel panel_kernel([[maybe_unused]] bool is_one_row) {
  using One = MultiplyPanels<Codes, true>;
  using Many = MultiplyPanels<Codes, false>;
  const Index rows = is_one_row ? 1 : panel_tile_rows(Bytes);
#ifdef __x86_64__
  if constexpr (Bytes == 64) {
    return {is_one_row ? run_avx512<One, const PanelProduct*> : run_avx512<Many, const PanelProduct*>, rows};
  } else if constexpr (Bytes == 32) {
    return {is_one_row ? run_avx2<One, const PanelProduct*> : run_avx2<Many, const PanelProduct*>, rows};
  } else {
    return {run_baseline<One, const PanelProduct*>, 1};
  }
#else
  return {is_one_row ? run_baseline<One, const PanelProduct*> : run_baseline<Many, const PanelProduct*>, rows};
#endif
}

template <class Dots>
PanelKernel panel_kernel(const quant::Encoding& e, bool is_one_row) {
  using enum quant::Codes;
  constexpr int bytes = sizeof(typename Dots::Words);
  if (e.codes == table) return panel_kernel<IntegerCodes<Dots, 4, true>, bytes>(is_one_row);
  if (e.codes == e4m3) return panel_kernel<FloatCodes<e4m3, 8>, bytes>(is_one_row);
  if (e.codes == f16) return panel_kernel<FloatCodes<f16, 16>, bytes>(is_one_row);
  if (e.codes == bf16) return panel_kernel<FloatCodes<bf16, 16>, bytes>(is_one_row);
  if (e.codes == f32) return panel_kernel<FloatCodes<f32, 32>, bytes>(is_one_row);
  if (e.bits == 4) return panel_kernel<IntegerCodes<Dots, 4>, bytes>(is_one_row);
  if (e.bits == 5) return panel_kernel<IntegerCodes<Dots, 5>, bytes>(is_one_row);
  if (e.bits == 6) return panel_kernel<IntegerCodes<Dots, 6>, bytes>(is_one_row);
  return panel_kernel<IntegerCodes<Dots, 8>, bytes>(is_one_row);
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

// For the rows of activations, padded to any kernel's tiles; and for sums in float, if X is narrower.
template <Floating X>
Index panel_workspace_bytes(const quant::Product<X>& p) {
  const Index group = p.b.encoding.is_integer() ? sizeof(RoundedGroup) : sizeof(PlainGroup);
  return (p.m > 1 ? ceil_div(p.m, 8) * 8 : 1) * p.b.groups * group + (Half<X> ? p.m * p.n * 4 : 0);
}

template <Floating X>
void multiply_panels(const quant::Product<X>& p, std::byte* workspace, ByteDots dots) {
  const PanelKernel kernel = panel_kernel_for<>(dots, p.b.encoding, p.m == 1);
  float* c = nullptr;
  if constexpr (Half<X>) c = reinterpret_cast<float*>(std::exchange(workspace, workspace + p.m * p.n * 4));
  if constexpr (!Half<X>) c = p.c;
  const PrepareRows<X> rows{p.b, p.a, p.m, p.k, kernel.tile_rows, workspace};
  in_parallel(ceil_div(p.m, kernel.tile_rows) * kernel.tile_rows, ceil_div(least_share, 8 * p.k) * 8,
              [&](Index begin, Index end) { dispatch<PrepareRows<X>>(&rows, begin, end); });
  const Index stride = Half<X> ? p.n : p.stride;
  in_parallel(p.n, ceil_div(16 * least_share, 64 * p.m * p.k) * 64, [&](Index begin, Index end) {
    const PanelProduct part{p.b,
                            p.first_row + begin,
                            p.first_row + end,
                            workspace,
                            p.m,
                            p.bias != nullptr ? p.bias + begin : nullptr,
                            c + begin,
                            stride};
    kernel.run(&part);
    if constexpr (Half<X>)
      copy_block(best_isa(), p.m, end - begin, static_cast<const float*>(part.c), stride, p.c + begin, p.stride);
  });
}

}  // namespace cpu

template <Floating X>
void quantized_mm(Cpu /*device*/, Rank& rank, const quant::Product<X>& p, const CallSite& site) {
  if constexpr (cpu::is_host_pass) {
    const Workspace workspace(rank, cpu::panel_workspace_bytes(p), site);
    cpu::multiply_panels(p, workspace.data(), cpu::best_byte_dots());
  }
}

}  // namespace typeshard::detail
