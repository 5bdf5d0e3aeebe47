// Kernels that scale each row by its own statistics: norms, softmax and cross-entropy. A row may be part of a longer
// one, in which case one kernel measures the part, and another applies the statistics of all the parts.
#pragma once

#include "typeshard/backend/cpu/math.hpp"
#include "typeshard/backend/cpu/reduce.hpp"
#include "typeshard/core/device.hpp"
#include "typeshard/core/kernel_arguments.hpp"

namespace typeshard::detail::cpu {

// The sum of Term::apply(x - shift). Padding with `neutral` must give terms of 0.
template <class Term, int W, Floating T>
TYPESHARD_INLINE Wide<T> sum_of_terms(const T* x, Index length, Wide<T> shift, Wide<T> neutral) {
  constexpr Index block = Index{64} * W;
  double total = 0;
  for (Index first = 0; first < length; first += block) {
    Vec<Wide<T>, W> sums{};
    for (Index i = first; i < min(first + block, length); i += W) {
      sums += Term::apply(load_next<W>(x + i, length - i, neutral) - shift);
    }
    total += horizontal_sum(sums);
  }
  return static_cast<Wide<T>>(total);
}

struct Square {
  template <Vector V>
  TYPESHARD_INLINE static V apply(const V& x) {
    return x * x;
  }
};

struct Exponential {
  template <Vector V>
  TYPESHARD_INLINE static V apply(const V& x) {
    return vexp(x);
  }
};

// Two passes, because E[x^2] - E[x]^2 cancels when the mean is large.
struct MeasureMoments {
  template <int Bytes, Floating T>
  TYPESHARD_INLINE static Moments<Wide<T>> run(const T* x, Index length, bool centred) {
    constexpr int w = width<Bytes, T>;
    const auto count = static_cast<Wide<T>>(length);
    const Wide<T> mean = centred && length > 0 ? fold_row<Reduction::sum, w>(x, length) / count : 0;
    return {count, mean, sum_of_terms<Square, w>(x, length, mean, mean)};
  }
};

struct Normalise {
  template <int Bytes, Floating T, Floating W>
  TYPESHARD_INLINE static void run(Index length, T* out, const T* x, const W* weight, const W* bias, Wide<T> mean,
                                   Wide<T> scale) {
    constexpr int w = width<Bytes, T>;
    for (Index i = 0; i < length; i += w) {
      auto y = (load_next<w>(x + i, length - i) - mean) * scale * load_next<w>(weight + i, length - i);
      if (bias != nullptr) y += load_next<w>(bias + i, length - i);
      store_next<w>(out + i, length - i, y);
    }
  }
};

struct MeasureExponentials {
  template <int Bytes, Floating T>
  TYPESHARD_INLINE static Exponentials<Wide<T>> run(const T* x, Index length) {
    constexpr int w = width<Bytes, T>;
    const Wide<T> peak = fold_row<Reduction::max, w>(x, length);
    return {peak, peak == lowest<T> ? 0 : sum_of_terms<Exponential, w>(x, length, peak, lowest<T>)};
  }
};

struct ScaleExponentials {
  template <int Bytes, Floating T>
  TYPESHARD_INLINE static void run(Index length, T* out, const T* x, Wide<T> peak, Wide<T> scale) {
    constexpr int w = width<Bytes, T>;
    for (Index i = 0; i < length; i += w)
      store_next<w>(out + i, length - i, vexp(load_next<w>(x + i, length - i) - peak) * scale);
  }
};

struct RowKernels {
  // Without `centred`, the moments are about 0, as RMS norm has them.
  template <Floating T>
  static void moments(Queue& /*queue*/, const Rows& rows, bool centred, Moments<Wide<T>>* out, const T* x) {
    share_rows(rows.count, rows.length,
               [&](Index row) { out[row] = dispatch<MeasureMoments>(x + row * rows.length, rows.length, centred); });
  }

  // `bias` may be null.
  template <Floating T, Floating W>
  static void normalise(Queue& /*queue*/, const Rows& rows, bool centred, const Parts<Moments<Wide<T>>>& parts,
                        double eps, T* out, const T* x, const W* weight, const W* bias) {
    if (rows.length == 0) return;
    share_rows(rows.count, rows.length, [&](Index row) {
      const Index at = row * rows.length;
      const auto all =
          parts.count > 0 ? merged_row(parts, rows.count, row) : dispatch<MeasureMoments>(x + at, rows.length, centred);
      const double scale = 1 / __builtin_sqrt(all.squares / static_cast<double>(rows.whole_length) + eps);
      dispatch<Normalise>(rows.length, out + at, x + at, weight, bias, all.mean, static_cast<Wide<T>>(scale));
    });
  }

  template <Floating T>
  static void exponentials(Queue& /*queue*/, const Rows& rows, Exponentials<Wide<T>>* out, const T* x) {
    share_rows(rows.count, rows.length,
               [&](Index row) { out[row] = dispatch<MeasureExponentials>(x + row * rows.length, rows.length); });
  }

  template <Floating T>
  static void softmax(Queue& /*queue*/, const Rows& rows, const Parts<Exponentials<Wide<T>>>& parts, T* out,
                      const T* x) {
    if (rows.length == 0) return;
    share_rows(rows.count, rows.length, [&](Index row) {
      const Index at = row * rows.length;
      const auto all =
          parts.count > 0 ? merged_row(parts, rows.count, row) : dispatch<MeasureExponentials>(x + at, rows.length);
      dispatch<ScaleExponentials>(rows.length, out + at, x + at, all.peak, 1 / all.sum);
    });
  }

  template <Floating T, Integer Id>
  static void logit_sums(Queue& /*queue*/, const Rows& rows, Index ignored, LogitSums<Wide<T>>* out, const T* logits,
                         const Id* targets, const Guard& guard) {
    share_rows(rows.count, rows.length, [&](Index row) {
      const auto target = static_cast<Index>(targets[row]);
      out[row] = {};
      if (target == ignored) return;
      if (target < 0 || target >= guard.limit) guard.raise(guard, target);
      const T* x = logits + row * rows.length;
      // The sum goes first: its loads wait least for each other, so it brings the row from memory fastest.
      out[row].total = dispatch<FoldRow<Reduction::sum>>(x, rows.length);
      out[row].exponentials = dispatch<MeasureExponentials>(x, rows.length);
      if (target >= rows.offset && target < rows.offset + rows.length) out[row].target = x[target - rows.offset];
    });
  }

  template <class S, Integer Id>
  static void sum_losses(Queue& /*queue*/, const Rows& rows, Index ignored, double smoothing,
                         const Parts<LogitSums<S>>& parts, LossSum* out, const Id* targets) {
    *out = {};
    for (Index row = 0; row < rows.count; ++row) {
      if (static_cast<Index>(targets[row]) == ignored) continue;
      const LogitSums<S> all = merged_row(parts, rows.count, row);
      const double peak = all.exponentials.peak;
      // A term of weight 0 is left out, since a logit of -inf would turn it into NaN.
      double loss = __builtin_log(all.exponentials.sum);
      if (smoothing < 1) loss += (1 - smoothing) * (peak - all.target);
      if (smoothing > 0) loss += smoothing * (peak - all.total / static_cast<double>(rows.whole_length));
      out->merge({loss, 1});
    }
  }

  template <Floating T>
  static void mean_loss(Queue& /*queue*/, const Parts<LossSum>& parts, T* out) {
    const LossSum all = merged_row(parts, 1, 0);
    *out = static_cast<T>(all.count > 0 ? all.total / all.count : __builtin_nan(""));
  }
};

}  // namespace typeshard::detail::cpu
