// The CPU's kernels for SwiGLU, which take a row at a time however short its blocks are.
#pragma once

#include "typeshard/backend/cpu/kernels.hpp"
#include "typeshard/ops/swiglu.hpp"

namespace typeshard::detail {
namespace cpu {

struct GateRow {
  template <int Bytes, Floating T>
  TYPESHARD_INLINE static void run(const Glu<T>* arguments, Index row) {
    constexpr int w = width<Bytes, T>;
    const Glu<T> p = *arguments;
    const Wide<T> scale = p.scale != nullptr ? p.scale[row] : 1;
    for (Index start = 0; start < p.features; start += p.block) {
      const Index at = row * p.stride + 2 * start;
      T* out = p.out + row * p.out_stride + start;
      for (Index i = 0, left = p.block; left > 0; i += w, left -= w) {
        store_next<w>(out + i, left,
                      GatedSilu{}(load_next<w>(p.gate + at + i, left), load_next<w>(p.up + at + i, left), scale));
      }
    }
  }
};

struct GateRowGradient {
  template <int Bytes, Floating T>
  TYPESHARD_INLINE static void run(const GluGradient<T>* arguments, Index row) {
    constexpr int w = width<Bytes, T>;
    const GluGradient<T> p = *arguments;
    const Wide<T> scale = p.scale != nullptr ? p.scale[row] : 1;
    Vec<Wide<T>, w> dot{};
    for (Index start = row * p.features; start < (row + 1) * p.features; start += p.block) {
      for (Index i = 0, left = p.block; left > 0; i += w, left -= w) {
        const Index at = 2 * start + i;
        auto gate = load_next<w>(p.pairs + at, left);
        auto up = load_next<w>(p.pairs + at + p.block, left);
        dot += GatedSilu::backward(load_next<w>(p.g + start + i, left), gate, up, scale);
        store_next<w>(p.d_pairs + at, left, gate);
        store_next<w>(p.d_pairs + at + p.block, left, up);
      }
    }
    if (p.d_scale != nullptr) p.d_scale[row] = horizontal_sum(dot);
  }
};

}  // namespace cpu

template <Floating T>
void launch_kernel(Cpu /*device*/, Queue& /*queue*/, const Glu<T>& p) {
  if constexpr (cpu::is_host_pass) {
    cpu::share_rows(p.rows, 4 * p.features, [&](Index row) { cpu::dispatch<cpu::GateRow>(&p, row); });
  }
}

template <Floating T>
void launch_kernel(Cpu /*device*/, Queue& queue, const GluGradient<T>& p) {
  if constexpr (cpu::is_host_pass) {
    const cpu::Isa isa = p.d_scale != nullptr ? cpu::isa_for_sums(queue) : cpu::best_isa();
    cpu::share_rows(p.rows, 4 * p.features, [&](Index row) { cpu::dispatch_on<cpu::GateRowGradient>(isa, &p, row); });
  }
}

}  // namespace typeshard::detail
