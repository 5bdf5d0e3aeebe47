// How the kernels that stream through memory cut their work for a rank's threads. No cut changes a result.
#pragma once

#include <concepts>

#include "typeshard/backend/cpu/team.hpp"

namespace typeshard::detail::cpu {

// Elements that take a few microseconds, which repays waking a thread. A multiple of every vector's width.
inline constexpr Index least_share = 16384;

// Calls visit(row) for each of `rows` rows that take `length` elements' work.
template <std::invocable<Index> Visit>
void share_rows(Index rows, Index length, const Visit& visit) {
  in_parallel(rows, ceil_div(least_share, max(length, 1)), [&visit](Index begin, Index end) {
    for (Index row = begin; row < end; ++row) visit(row);
  });
}

// The results of `reduce(first, count)` on stretches that cover `length` elements, and depend on nothing else.
template <class T>
struct Chunks {
  static constexpr Index most = 256;

  template <std::invocable<Index, Index> Reduce>
  Chunks(Index length, const Reduce& reduce) {
    const Index each = ceil_div(length, most * least_share) * least_share;
    if (length > 0) count = ceil_div(length, each);
    share_rows(count, each, [&](Index i) { results[i] = reduce(i * each, min(each, length - i * each)); });
  }

  Index count = 0;
  T results[most];
};

}  // namespace typeshard::detail::cpu
