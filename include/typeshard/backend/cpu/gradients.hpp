// Kernels of the backward pass that the forward ones cannot stand in for. They take float or double.
#pragma once

#include <concepts>

#include "typeshard/backend/cpu/elementwise.hpp"
#include "typeshard/backend/cpu/rows.hpp"
#include "typeshard/core/gradient_arguments.hpp"

namespace typeshard::detail::cpu {

// g times the slope at `at`, which is the function's argument or its result.
template <Unary Op>
struct Slope {
  template <Vector V>
  TYPESHARD_INLINE static V apply(const V& g, const V& at) {
    using T = Lane<V>;
    if constexpr (Op == Unary::relu) return at <= 0 ? V{} : g;
    if constexpr (Op == Unary::abs) return (at > 0 ? g : V{}) - (at < 0 ? g : V{});
    if constexpr (Op == Unary::sqrt) return g / (at + at);
    if constexpr (Op == Unary::tanh) return g * (1 - at * at);
    if constexpr (Op == Unary::sigmoid) return g * (at * (1 - at));
    if constexpr (Op == Unary::silu) {
      const V x = bounded(at);
      const V s = vsigmoid(x);
      return g * (s + x * s * (1 - s));
    }
    if constexpr (Op == Unary::gelu_tanh) {
      constexpr auto linear = static_cast<T>(1.5957691216057308);
      constexpr auto cubic = static_cast<T>(1.5957691216057308 * 0.044715);
      const V x = bounded(at);
      const V s = vsigmoid(x * (x * x * cubic + linear));
      return g * (s + x * s * (1 - s) * (x * x * (3 * cubic) + linear));
    }
    if constexpr (Op == Unary::gelu) {
      // gelu(x) / x is the normal distribution's integral, which has long been flat this close to 0.
      const V x = bounded(at);
      const V away = x * x < static_cast<T>(1e-36) ? V{} + static_cast<T>(1e-18) : x;
      return g * (vgelu(away) / away + x * vexp(x * x * static_cast<T>(-0.5)) * static_cast<T>(0.3989422804014327));
    }
  }

 private:
  // The slopes have reached their limits by here, and an infinity would turn them into NaN.
  template <Vector V>
  TYPESHARD_INLINE static V bounded(const V& x) {
    const V below = x > 1000 ? V{} + 1000 : x;
    return below < -1000 ? V{} - 1000 : below;
  }
};

struct MeasureNormSums {
  template <int Bytes, std::floating_point T>
  TYPESHARD_INLINE static NormSums<T> run(Index length, Moments<T> moments, const T* x, const T* weight, const T* g) {
    constexpr int w = width<Bytes, T>;
    Vec<T, w> sums{};
    Vec<T, w> dots{};
    for (Index i = 0; i < length; i += w) {
      const auto v = load_next<w>(g + i, length - i) * load_next<w>(weight + i, length - i);
      sums += v;
      dots += v * (load_next<w>(x + i, length - i) - moments.mean);
    }
    return {moments, fold_lanes<Reduction::sum>(sums), fold_lanes<Reduction::sum>(dots)};
  }
};

struct ApplyNormSlope {
  template <int Bytes, std::floating_point T>
  TYPESHARD_INLINE static void run(NormGradient<T> p, Index start, NormSlope<T> slope) {
    constexpr int w = width<Bytes, T>;
    for (Index i = 0; i < p.rows.length; i += w) {
      const Index left = p.rows.length - i;
      const auto g = load_next<w>(p.g + start + i, left);
      const auto n = (load_next<w>(p.x + start + i, left) - slope.mean) * slope.scale;
      const auto v = g * load_next<w>(p.weight + i, left);
      if (p.dx != nullptr) store_next<w>(p.dx + start + i, left, (v - slope.shift - n * slope.tilt) * slope.scale);
      if (p.products != nullptr) store_next<w>(p.products + start + i, left, g * n);
    }
  }
};

struct ApplyLossSlope {
  template <int Bytes, std::floating_point T>
  TYPESHARD_INLINE static void run(Index length, T* out, const T* x, LossSlope<T> slope) {
    constexpr int w = width<Bytes, T>;
    for (Index i = 0; i < length; i += w) {
      const auto exponential = vexp(load_next<w>(x + i, length - i) - slope.peak);
      store_next<w>(out + i, length - i, exponential * slope.scale - slope.spread);
    }
  }
};

struct GradientKernels {
  // Whether a product of 16-bit operands is faster than one of their fp32 copies by enough to compile both.
  static constexpr bool multiplies_halves = false;

  template <Unary Op, std::floating_point T>
  static void slope(Queue& /*queue*/, Index count, T* out, const T* g, const T* at) {
    map_dense<Slope<Op>>(count, out, g, at);
  }

  template <std::floating_point T>
  static void norm_sums(Queue& /*queue*/, const NormGradient<T>& p, NormSums<T>* out) {
    const Index length = p.rows.length;
    share_rows(p.rows.count, length, [&](Index row) {
      const T* x = p.x + row * length;
      out[row] = dispatch<MeasureNormSums>(length, dispatch<MeasureMoments>(x, length, p.centred), x, p.weight,
                                           p.g + row * length);
    });
  }

  template <std::floating_point T>
  static void norm_gradient(Queue& /*queue*/, const NormGradient<T>& p, const Parts<NormSums<T>>& parts) {
    if (p.rows.length == 0) return;
    share_rows(p.rows.count, p.rows.length, [&](Index row) {
      const NormSlope<T> slope(merged_row(parts, p.rows.count, row), p.rows.whole_length, p.centred, p.eps);
      dispatch<ApplyNormSlope>(p, row * p.rows.length, slope);
    });
  }

  template <std::floating_point T, Integer Id>
  static void loss_gradient(Queue& /*queue*/, const LossGradient<T, Id>& p) {
    const Index length = p.rows.length;
    if (length == 0) return;
    const double share = *p.g / merged_row(p.losses, 1, 0).count;
    share_rows(p.rows.count, length, [&](Index row) {
      T* out = p.out + row * length;
      if (static_cast<Index>(p.targets[row]) == p.ignored) {
        __builtin_memset(out, 0, to_size(length) * sizeof(T));
        return;
      }
      const LossSlope<T> slope(p, row, share);
      dispatch<ApplyLossSlope>(length, out, p.logits + row * length, slope);
      if (slope.target >= 0 && slope.target < length) out[slope.target] -= slope.hit;
    });
  }

  // `workspace` has room for two indices a row. Threads take columns, since ids may repeat.
  template <std::floating_point T, Integer Id>
  static void add_rows(Queue& /*queue*/, const RowSums<T, Id>& p, Index* /*workspace*/) {
    in_parallel(p.length, 128 * ceil_div(least_share, 128 * max(p.count, 1)), [&](Index begin, Index end) {
      for (Index i = 0; i < p.count; ++i) {
        const Index row = static_cast<Index>(p.ids[i]) - p.first;
        if (!p.adds_to(row)) continue;
        T* to = p.table + row * p.length + begin;
        dispatch<Map<BinaryFunction<Binary::add>>>(end - begin, to, Input<T>{to}, Input<T>{p.g + i * p.length + begin});
      }
    });
  }

  // Writes g [outer, k, inner] into `out`, which holds `span.length` positions from `offset` on, at distinct indices.
  template <std::floating_point T>
  static void scatter(Queue& /*queue*/, const Span& span, Index offset, Index k, T* out, const T* g,
                      const Index* indices) {
    for (Index i = 0; i < span.outer * k * span.inner; ++i) {
      const Index at = indices[i] - offset;
      if (at < 0 || at >= span.length) continue;
      out[(i / (k * span.inner) * span.length + at) * span.inner + i % span.inner] = g[i];
    }
  }
};

}  // namespace typeshard::detail::cpu
