// The plain values that every device's kernels take. None says anything about sharding.
#pragma once

#include <cstdint>

#include "typeshard/core/element.hpp"
#include "typeshard/core/error.hpp"
#include "typeshard/core/loops.hpp"

namespace typeshard::detail {

enum class Unary : std::uint8_t { negate, relu, abs, silu, gelu, gelu_tanh, exp, log, sqrt, tanh, sigmoid };

enum class Binary : std::uint8_t {
  add,
  subtract,
  multiply,
  divide,
  less,
  less_equal,
  greater,
  greater_equal,
  equal,
  not_equal
};

constexpr bool compares(Binary op) { return op >= Binary::less; }

// An operand of an elementwise kernel: memory, or, where `data` is null, one value at full precision.
template <Element T>
struct Input {
  const T* data = nullptr;
  Wide<T> value{};
};

// How a kernel reports a bad value. A device that finds it later keeps a copy, and raises at its next wait.
struct Guard {
  void (*raise)(const Guard& guard, Index value);
  int rank;
  CallSite site;
  // Ids lie in [0, limit).
  Index limit = 0;
};

// c [m, n] = a [m, k] times b, plus bias [n] if it is not null. All are dense.
template <Element X, Element W>
struct Product {
  Index m, n, k;
  const X* a;
  const W* b;
  const Wide<X>* bias;
  X* c;
  // Takes the place of `bias` if that was given in 16 bits, on a device whose kernels have `takes_narrow_bias`.
  const X* narrow_bias = nullptr;
  // Adds to c instead. Only without a bias, and where all three are float or all are double.
  bool accumulate = false;
  // Allows a float a to be rounded to bf16, if b is bf16.
  bool rounds_a = false;
};

// Whether b is stored [n, k], as weights are, or [k, n]. `outer` is the product that gives a weight's gradient: b is
// stored [k, n], and a is stored [k, m].
enum class Transpose : std::uint8_t { nt, nn, tn };

// A dense matrix whose rows are parts of longer ones.
struct Rows {
  Index count;
  Index length;
  // Where our part starts, and how long the whole row is.
  Index offset;
  Index whole_length;
};

// Statistics of every part of every row, as [parts, rows]. With none, the rows are whole.
template <class Statistic>
struct Parts {
  const Statistic* data = nullptr;
  Index count = 0;
};

// `squares` is the sum of squared distances from `mean`.
template <class T>
struct Moments {
  T count, mean, squares;

  TYPESHARD_HOST_DEVICE void merge(const Moments& other) {
    if (!(other.count > 0)) return;
    const T gap = other.mean - mean;
    const T share = other.count / (count + other.count);
    squares += other.squares + gap * (gap * (count * share));
    mean += gap * share;
    count += other.count;
  }
};

// `sum` is that of exp(x - peak). No elements, or only -inf, give a peak of -inf and a sum of 0.
template <class T>
struct Exponentials {
  T peak, sum;

  TYPESHARD_HOST_DEVICE void merge(const Exponentials& other) {
    if (other.sum == 0) return;
    const T higher = other.peak > peak ? other.peak : peak;
    sum = static_cast<T>(sum * __builtin_exp(peak - higher) + other.sum * __builtin_exp(other.peak - higher));
    peak = higher;
  }
};

template <class T>
struct LogitSums {
  Exponentials<T> exponentials;
  // The target's logit, 0 in the other parts; and the sum of all the logits.
  T target, total;

  TYPESHARD_HOST_DEVICE void merge(const LogitSums& other) {
    exponentials.merge(other.exponentials);
    target += other.target;
    total += other.total;
  }
};

template <class Statistic>
TYPESHARD_HOST_DEVICE Statistic merged_row(const Parts<Statistic>& parts, Index rows, Index row) {
  Statistic total = parts.data[row];
  for (Index part = 1; part < parts.count; ++part) total.merge(parts.data[part * rows + row]);
  return total;
}

struct LossSum {
  double total, count;

  TYPESHARD_HOST_DEVICE void merge(const LossSum& other) {
    total += other.total;
    count += other.count;
  }
};

// An index of -1 fills the place of an element that a short piece lacks.
template <class T>
struct Candidate {
  T value;
  Index index;

  // NaN counts as the largest value, and the lower index wins a tie.
  TYPESHARD_HOST_DEVICE bool beats(const Candidate& other) const {
    if (index < 0 || other.index < 0) return index > other.index;
    if (value > other.value || value < other.value) return value > other.value;
    if constexpr (Floating<T>) {
      if (__builtin_isnan(value) != __builtin_isnan(other.value)) return __builtin_isnan(value);
    }
    return index < other.index;
  }
};

}  // namespace typeshard::detail
