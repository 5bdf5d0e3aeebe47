// The plain values that every device's gradient kernels take, and the arithmetic that they share.
#pragma once

#include "typeshard/core/kernel_arguments.hpp"

namespace typeshard::detail {

// Whether the slope is found from the function's result, rather than from its argument.
constexpr bool slope_uses_result(Unary op) {
  return op == Unary::relu || op == Unary::exp || op == Unary::sqrt || op == Unary::tanh || op == Unary::sigmoid;
}

// A dense array seen as [outer, length, inner] about some of its dimensions.
struct Span {
  Index outer, length, inner;
};

// Of a normalised row x whose result has the gradient g, with v = g * weight: the sums of v and of v * (x - mean).
template <class T>
struct NormSums {
  Moments<T> moments;
  T sum, dot;

  TYPESHARD_HOST_DEVICE void merge(const NormSums& other) {
    const T before = moments.mean;
    moments.merge(other.moments);
    dot += sum * (before - moments.mean) + other.dot + other.sum * (other.moments.mean - moments.mean);
    sum += other.sum;
  }
};

// With n = (x - mean) * scale, the gradient of x is (v - shift - n * tilt) * scale.
template <class T>
struct NormSlope {
  T mean, scale, shift, tilt;

  TYPESHARD_HOST_DEVICE NormSlope(const NormSums<T>& all, Index length, bool centred, double eps)
      : mean(all.moments.mean),
        scale(static_cast<T>(1 / __builtin_sqrt(all.moments.squares / static_cast<double>(length) + eps))),
        shift(centred ? all.sum / static_cast<T>(length) : 0),
        tilt(all.dot * scale / static_cast<T>(length)) {}
};

// The operands of a norm's gradient kernels. `dx` and `products`, which receives g * n, may be null. The
// latter may be `x`.
template <class T>
struct NormGradient {
  Rows rows;
  bool centred;
  double eps;
  const T* x;
  const T* weight;
  const T* g;
  T* dx;
  T* products;
};

// The statistics are those of the forward pass, and `g` is the gradient of the mean loss. `out` may be `logits`.
template <class T, class Id>
struct LossGradient {
  Rows rows;
  Index ignored;
  double smoothing;
  Parts<LogitSums<T>> sums;
  Parts<LossSum> losses;
  const T* g;
  const T* logits;
  const Id* targets;
  T* out;
};

// A logit's gradient is exp(logit - peak) * scale - spread, less `hit` at `target`, which counts within our part.
template <class T>
struct LossSlope {
  T peak, scale, spread, hit;
  Index target;

  template <class Id>
  TYPESHARD_HOST_DEVICE LossSlope(const LossGradient<T, Id>& p, Index row, double share) {
    const Exponentials<T> all = merged_row(p.sums, p.rows.count, row).exponentials;
    peak = all.peak;
    scale = static_cast<T>(share / all.sum);
    spread = static_cast<T>(share * p.smoothing / static_cast<double>(p.rows.whole_length));
    hit = static_cast<T>(share * (1 - p.smoothing));
    target = static_cast<Index>(p.targets[row]) - p.rows.offset;
  }
};

// Row i of g [count, length] is added to row ids[i] - first of `table`, if that is one of the `held` rows, and
// the id is not `padding`.
template <class T, class Id>
struct RowSums {
  Index count, length, first, held, padding;
  const T* g;
  const Id* ids;
  T* table;

  TYPESHARD_HOST_DEVICE bool adds_to(Index row) const { return row >= 0 && row < held && row + first != padding; }
};

}  // namespace typeshard::detail
