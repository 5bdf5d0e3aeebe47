// Shares a matrix product among a rank's threads, each of which computes a rectangle of C.
#pragma once

#include "typeshard/backend/cpu/gemm_problem.hpp"
#include "typeshard/backend/cpu/team.hpp"
#include "typeshard/core/error.hpp"
#include "typeshard/core/index.hpp"

namespace typeshard::detail::cpu {

// Rectangles of `rows` x `columns`, `across` to a row of them. The last of a row or column may be smaller.
struct Shares {
  Index rows, columns, across, count;
};

// The cut into at most `threads` rectangles whose largest takes least time.
[[gnu::noinline]] inline Shares share_out(Index m, Index n, Index k, const Sharing& sharing, Index threads) {
  // Reading B costs as much as so many more rows would, and a thread is worth waking for so many multiplications.
  constexpr Index rows_for_b = 16;
  constexpr Index least_work = 1 << 18;
  Shares best{m, n, 1, 1};
  if (threads == 1) return best;
  const auto cost = [&](const Shares& s) { return (s.rows + rows_for_b) * (s.columns + sharing.columns_for_a); };
  threads = min(threads, cost(best) / ceil_div(least_work, k));
  for (Index down = 1; down <= threads; ++down) {
    const Index rows = min(m, round_up(ceil_div(m, down), sharing.rows));
    const Index columns = min(n, round_up(ceil_div(n, threads / down), sharing.columns));
    const Shares cut{rows, columns, ceil_div(n, columns), ceil_div(m, rows) * ceil_div(n, columns)};
    if (cost(cut) < cost(best)) best = cut;
  }
  return best;
}

// A kernel sums an element in the same order wherever a rectangle begins, so the cut does not change the result.
template <class Kernel, Order A, Order B, Floating X, Floating W>
class SharedProduct {
 public:
  explicit SharedProduct(const Gemm<X, W>& g) : g_(g), shares_(share_out(g.m, g.n, g.k, Kernel::sharing, g.threads)) {
    for (Index s = 0; s < shares_.count; ++s) {
      each_ = max(each_, round_up(Kernel(share(s)).scratch_elements(), line_of<Wide<X>>));
    }
  }

  [[nodiscard]] Index scratch_elements() const { return shares_.count * each_; }

  void run(Isa isa, Wide<X>* workspace) const {
    in_parallel(shares_.count, 1, [&](Index begin, Index end) {
      for (Index s = begin; s < end; ++s) Kernel(share(s)).run(isa, workspace + s * each_);
    });
  }

 private:
  [[nodiscard]] Gemm<X, W> share(Index s) const {
    const Index i = s / shares_.across * shares_.rows;
    const Index j = s % shares_.across * shares_.columns;
    Gemm<X, W> part = g_;
    part.m = min(shares_.rows, g_.m - i);
    part.n = min(shares_.columns, g_.n - j);
    part.a = element_at<A>(g_.a, g_.lda, i, 0);
    part.b = element_at<B>(g_.b, g_.ldb, j, 0);
    part.c += i * g_.ldc + j;
    if (part.bias != nullptr) part.bias += j;
    return part;
  }

  const Gemm<X, W>& g_;
  Shares shares_;
  Index each_ = 0;
};

}  // namespace typeshard::detail::cpu
