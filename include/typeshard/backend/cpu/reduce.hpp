// The CPU's kernels that reduce a dimension to one value.
#pragma once

#include "typeshard/backend/cpu/fold.hpp"
#include "typeshard/backend/cpu/shares.hpp"

namespace typeshard::detail::cpu {

// Folds `count` vectors that lie `stride` elements apart; the last has `last` lanes, the others `active`.
// Blocks are folded pairwise, so that a sum's error grows with the logarithm of its length.
template <Reduction Op, int W, Element T>
TYPESHARD_INLINE Vec<Wide<T>, W> fold_vectors(const T* x, Index count, Index stride, Index active, Index last) {
  using V = Vec<Wide<T>, W>;
  constexpr Index block = 32;
  V pending[64];
  int depth = 0;
  for (Index first = 0, blocks = 1; first < count; first += block, ++blocks) {
    V total = broadcast<W>(identity<Op, T>);
    for (Index i = first; i < min(first + block, count); ++i) {
      total = fold<Op>(total, load_next<W>(x + i * stride, i + 1 < count ? active : last, identity<Op, T>));
    }
    for (Index carries = blocks; carries % 2 == 0; carries /= 2) total = fold<Op>(pending[--depth], total);
    pending[depth++] = total;
  }
  V total = broadcast<W>(identity<Op, T>);
  while (depth > 0) total = fold<Op>(pending[--depth], total);
  return total;
}

template <Reduction Op, int W, Element T>
TYPESHARD_INLINE Wide<T> fold_row(const T* x, Index length) {
  return fold_lanes<Op>(fold_vectors<Op, W>(x, ceil_div(length, W), W, W, (length - 1) % W + 1));
}

template <Reduction Op>
struct FoldRow {
  template <int Bytes, Element T>
  TYPESHARD_INLINE static Wide<T> run(const T* x, Index length) {
    return fold_row<Op, width<Bytes, T>>(x, length);
  }
};

// Folds the first `columns` columns of `length` rows, which lie `stride` elements apart.
template <Reduction Op>
struct FoldColumns {
  template <int Bytes, Element T>
  TYPESHARD_INLINE static void run(Index length, Index columns, Index stride, T* out, const T* x,
                                   [[maybe_unused]] Wide<T> divisor) {
    constexpr int w = width<Bytes, T>;
    for (Index i = 0; i < columns; i += w) {
      auto total = fold_vectors<Op, w>(length > 0 ? x + i : x, length, stride, columns - i, columns - i);
      if constexpr (Floating<T>) total /= divisor;
      store_next<w>(out + i, columns - i, total);
    }
  }
};

template <Reduction Op, Element T>
Wide<T> fold_long_row(Isa isa, const T* x, Index length) {
  if (length <= least_share) return dispatch_on<FoldRow<Op>>(isa, x, length);
  const Chunks<Wide<T>> parts(
      length, [=](Index first, Index count) { return dispatch_on<FoldRow<Op>>(isa, x + first, count); });
  return dispatch_on<FoldRow<Op>>(isa, +parts.results, parts.count);
}

template <Reduction Op, Scalar T>
void reduce(Isa isa, Index outer, Index length, Index inner, T* out, const T* x, Wide<T> divisor) {
  if (inner == 1) {
    return share_rows(outer, length, [=](Index o) {
      out[o] = static_cast<T>(fold_long_row<Op>(isa, x + o * length, length) / divisor);
    });
  }
  in_parallel(outer * inner, 32 * ceil_div(least_share, 32 * max(length, 1)), [=](Index begin, Index end) {
    for (Index columns = 0; begin < end; begin += columns) {
      const Index column = begin % inner;
      columns = min(inner - column, end - begin);
      const T* from = length > 0 ? x + (begin - column) * length + column : x;
      dispatch<FoldColumns<Op>>(length, columns, inner, out + begin, from, divisor);
    }
  });
}

template <Floating V>
Complex<V> pairwise_sum(const Complex<V>* x, Index length) {
  if (length > 32) return pairwise_sum(x, length / 2) + pairwise_sum(x + length / 2, length - length / 2);
  Complex<V> total = 0;
  for (Index i = 0; i < length; ++i) total = total + x[i];
  return total;
}

// Complex numbers are only summed.
template <Reduction Op, Floating V>
void reduce(Isa isa, Index outer, Index length, Index inner, Complex<V>* out, const Complex<V>* x,
            Complex<V> /*divisor*/) {
  if (inner == 1) return share_rows(outer, length, [=](Index o) { out[o] = pairwise_sum(x + o * length, length); });
  reduce<Op>(isa, outer, length, 2 * inner, reinterpret_cast<V*>(out), reinterpret_cast<const V*>(x), 1);
}

}  // namespace typeshard::detail::cpu
