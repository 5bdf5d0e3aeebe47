// The matrix product, for every element type and storage order. Each of a rank's threads computes a rectangle of C.
#pragma once

#include <concepts>
#include <type_traits>

#include "typeshard/backend/cpu/gemm_blocked.hpp"
#include "typeshard/backend/cpu/gemm_dots.hpp"
#include "typeshard/backend/cpu/gemm_outer.hpp"
#include "typeshard/backend/cpu/gemm_pack.hpp"
#include "typeshard/backend/cpu/gemm_problem.hpp"
#include "typeshard/backend/cpu/gemm_rows.hpp"
#include "typeshard/backend/cpu/simd_isa.hpp"
#include "typeshard/backend/cpu/team.hpp"
#include "typeshard/core/element.hpp"
#include "typeshard/core/index.hpp"

namespace typeshard::detail::cpu {

// Rectangles of `rows` x `columns`, `across` to a row of them. The last of a row or column may be smaller.
struct WorkSplit {
  Index rows, columns, across, count;
};

// The cut into at most `threads` rectangles whose largest takes least time.
[[gnu::noinline]] inline WorkSplit share_out(Index m, Index n, Index k, const Sharing& sharing, Index threads) {
  // Reading B costs as much as so many more rows would, and a thread is worth waking for so many multiplications.
  constexpr Index rows_for_b = 16;
  constexpr Index least_work = 1 << 18;
  WorkSplit best{m, n, 1, 1};
  if (threads == 1) return best;
  const auto cost = [&](const WorkSplit& s) { return (s.rows + rows_for_b) * (s.columns + sharing.columns_for_a); };
  threads = min(threads, cost(best) / ceil_div(least_work, k));
  for (Index down = 1; down <= threads; ++down) {
    const Index rows = min(m, round_up(ceil_div(m, down), sharing.rows));
    const Index columns = min(n, round_up(ceil_div(n, threads / down), sharing.columns));
    const WorkSplit cut{rows, columns, ceil_div(n, columns), ceil_div(m, rows) * ceil_div(n, columns)};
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
      each_ = max(each_, round_up(Kernel(share(s)).workspace_elements(), line_of<Wide<X>>));
    }
  }

  [[nodiscard]] Index workspace_elements() const { return shares_.count * each_; }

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
  WorkSplit shares_;
  Index each_ = 0;
};

// Calls `use` with the kernel that suits a product, none of whose sizes is 0.
template <Order A, Order B, Floating X, Floating W, class Use>
auto with_kernel(const Gemm<X, W>& g, Isa isa, const Use& use) {
  using FewRows = std::conditional_t<B == Order::k_last, DotProduct<A, X, W>, ScaledRowsProduct<A, X, W>>;
  if (FewRows::suits(g, isa)) return use(SharedProduct<FewRows, A, B, X, W>(g));
  if constexpr (A == Order::k_first && B == Order::k_first && std::same_as<Gemm<X, W>, Gemm<float, float>>) {
    if (OuterProducts::suits(g, isa)) return use(SharedProduct<OuterProducts, A, B, X, W>(g));
  }
  if constexpr (A == Order::k_last && B == Order::k_last && std::same_as<W, bf16> && !std::same_as<X, f16>) {
    if ((Half<X> || g.rounds_a) && g.k % 2 == 0 && g.ldb % 2 == 0 && multiplies_pairs(isa)) {
      return use(SharedProduct<BlockedProduct<A, B, X, W, MultiplyTile<true>>, A, B, X, W>(g));
    }
  }
  return use(SharedProduct<BlockedProduct<A, B, X, W>, A, B, X, W>(g));
}

// Unsigned arithmetic wraps where signed would be undefined.
template <Order A, Order B, Integer T>
void integer_product(const Gemm<T, T>& g) {
  using Unsigned = std::make_unsigned_t<T>;
  for (Index i = 0; i < g.m; ++i) {
    for (Index j = 0; j < g.n; ++j) {
      auto sum = static_cast<Unsigned>(g.accumulate ? g.c[i * g.ldc + j] : g.bias == nullptr ? 0 : g.bias[j]);
      for (Index p = 0; p < g.k; ++p) {
        sum += static_cast<Unsigned>(*element_at<A>(g.a, g.lda, i, p)) *
               static_cast<Unsigned>(*element_at<B>(g.b, g.ldb, j, p));
      }
      g.c[i * g.ldc + j] = static_cast<T>(sum);
    }
  }
}

// Depends only on the sizes, the types, the threads and `isa`. May be 0, and `workspace` may then be null.
template <Order A, Order B, class X, class W>
Index gemm_scratch_bytes(const Gemm<X, W>& g, [[maybe_unused]] Isa isa = best_isa()) {
  if constexpr (Integer<X>) {
    return 0;
  } else {
    if (g.m == 0 || g.n == 0 || g.k == 0) return 0;
    return bytes_of<Wide<X>> *
           with_kernel<A, B>(g, isa, [](const auto& kernel) { return kernel.workspace_elements(); });
  }
}

// Sums in Wide<X> and rounds to X once. The order of the sum depends on the sizes, the strides and `isa`, never on
// addresses or on the number of threads.
// `workspace` is aligned to 64 bytes, holds gemm_scratch_bytes(g, isa), and need not be initialised.
template <Order A, Order B, class X, class W>
void gemm(const Gemm<X, W>& g, [[maybe_unused]] void* workspace, [[maybe_unused]] Isa isa = best_isa()) {
  if constexpr (Integer<X>) {
    integer_product<A, B>(g);
  } else {
    if (g.m == 0 || g.n == 0) return;
    if (g.k == 0) {
      for (Index i = 0; i < g.m && !g.accumulate; ++i) fill_zero(g.c + i * g.ldc, g.n);
      if (g.bias != nullptr) copy_block(isa, g.m, g.n, g.bias, 0, g.c, g.ldc);
    } else {
      with_kernel<A, B>(g, isa, [&](const auto& kernel) { kernel.run(isa, static_cast<Wide<X>*>(workspace)); });
    }
  }
}

}  // namespace typeshard::detail::cpu
