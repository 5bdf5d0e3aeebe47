// The matrix product on a rank's threads, for every element type and storage order.
#pragma once

#include <concepts>
#include <type_traits>

#include "typeshard/backend/cpu/gemm_blocked.hpp"
#include "typeshard/backend/cpu/gemm_dots.hpp"
#include "typeshard/backend/cpu/gemm_outer.hpp"
#include "typeshard/backend/cpu/gemm_pack.hpp"
#include "typeshard/backend/cpu/gemm_problem.hpp"
#include "typeshard/backend/cpu/gemm_rows.hpp"
#include "typeshard/backend/cpu/gemm_shares.hpp"
#include "typeshard/backend/cpu/simd_isa.hpp"
#include "typeshard/core/element.hpp"
#include "typeshard/core/index.hpp"

namespace typeshard::detail::cpu {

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
      return use(SharedProduct<BlockedProduct<A, B, X, W, true>, A, B, X, W>(g));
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
    return bytes_of<Wide<X>> * with_kernel<A, B>(g, isa, [](const auto& kernel) { return kernel.scratch_elements(); });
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
