// One row, as a functor of `for_each_row` sees it on the CPU: one thread works on it, a vector at a time.
#pragma once

#include "typeshard/backend/cpu/map.hpp"
#include "typeshard/backend/cpu/reduce.hpp"

namespace typeshard::detail::cpu {

// backend/cuda/row.hpp has the same members. Pointers are to the row's own elements.
template <int Bytes>
struct Row {
  static constexpr int threads = 1;

  Index index;
  Index length;

  TYPESHARD_INLINE Index start() const { return index * length; }
  TYPESHARD_INLINE static int thread() { return 0; }
  TYPESHARD_INLINE static void sync() {}

  // Of one value from each of the row's threads.
  template <Reduction Op, Element V>
  TYPESHARD_INLINE static V all_reduce(Fold<Op> /*op*/, V value) {
    return value;
  }

  // Inputs are pointers or `Input`s.
  template <class Function, Element Out>
  TYPESHARD_INLINE void map(const Function& function, Out* out, const auto&... in) const {
    map_run<Bytes>(function, length, out, input_of(in)...);
  }

  template <Reduction Op, Element T>
  TYPESHARD_INLINE Wide<T> reduce(Fold<Op> /*op*/, const T* x) const {
    return fold_row<Op, width<Bytes, T>>(x, length);
  }

  // Of term(x[i], others[i]...), in the type of x's arithmetic. Blocks add up in double, so a long sum stays accurate.
  template <Reduction Op, class Term, Floating T, Element... Others>
  TYPESHARD_INLINE Wide<T> reduce(Fold<Op> op, const Term& term, const T* x, Input<Others>... others) const {
    using V = Wide<T>;
    constexpr int w = width<Bytes, T, Others...>;
    double total = identity<Op, T>;
    for (Index i = 0; i < length;) {
      Vec<V, w> block = broadcast<w>(identity<Op, T>);
      const Index end = min(i + Index{64} * w, length);
      for (; i + w <= end; i += w)
        block = fold<Op>(block, apply<V, w>(term, w, load<w>(x + i), fetch<w>(others, i, w)...));
      if (const Index left = end - i; left > 0) {
        const auto last = apply<V, w>(term, left, load_some<w>(x + i, left, {}), fetch<w>(others, i, left)...);
        Vec<V, w> lane{};
        for (int j = 0; j < w; ++j) lane[j] = static_cast<V>(j);
        block = lane < static_cast<V>(left) ? fold<Op>(block, last) : block;
        i = end;
      }
      total = op(total, static_cast<double>(fold_lanes<Op>(block)));
    }
    return static_cast<V>(total);
  }
};

template <class Function, class... Pointers>
struct EachRow {
  template <int Bytes>
  TYPESHARD_INLINE static void run(const Function* given, Index begin, Index end, Index length, Pointers... data) {
    const Function function = *given;
    for (Index row = begin; row < end; ++row) function(Row<Bytes>{row, length}, data...);
  }
};

}  // namespace typeshard::detail::cpu
