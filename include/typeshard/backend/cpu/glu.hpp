// SwiGLU and its gradient, for dense and grouped MLPs alike.
#pragma once

#include "typeshard/backend/cpu/fold.hpp"
#include "typeshard/backend/cpu/math.hpp"
#include "typeshard/backend/cpu/shares.hpp"
#include "typeshard/moe/arguments.hpp"

namespace typeshard::detail::cpu {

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
                      vsilu(load_next<w>(p.gate + at + i, left)) * load_next<w>(p.up + at + i, left) * scale);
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
        const auto gate = load_next<w>(p.pairs + at, left);
        const auto up = load_next<w>(p.pairs + at + p.block, left);
        const auto open = vsigmoid(gate);
        const auto passed = load_next<w>(p.g + start + i, left) * open;
        dot += passed * gate * up;
        store_next<w>(p.d_pairs + at, left, passed * scale * up * (1 + gate * (1 - open)));
        store_next<w>(p.d_pairs + at + p.block, left, passed * scale * gate);
      }
    }
    if (p.d_scale != nullptr) p.d_scale[row] = horizontal_sum(dot);
  }
};

struct GluKernels {
  template <Floating T>
  static void glu(Queue& /*queue*/, const Glu<T>& p) {
    share_rows(p.rows, 4 * p.features, [&](Index row) { dispatch<GateRow>(&p, row); });
  }

  // The gradient may be written over the pairs.
  template <Floating T>
  static void glu_gradient(Queue& /*queue*/, const GluGradient<T>& p) {
    share_rows(p.rows, 4 * p.features, [&](Index row) { dispatch<GateRowGradient>(&p, row); });
  }

  // x is [rows, 2, length].
  template <Floating T>
  static void swiglu(Queue& queue, Index rows, Index length, T* out, const T* x) {
    glu(queue, Glu<T>{rows, length, length, x, x + (rows > 0 ? length : 0), 2 * length, nullptr, out, length});
  }

  template <Floating T>
  static void swiglu_gradient(Queue& queue, Index rows, Index length, T* out, const T* x, const T* g) {
    glu_gradient(queue, GluGradient<T>{rows, length, length, x, nullptr, g, out, nullptr});
  }
};

}  // namespace typeshard::detail::cpu
