// The matrix product on one core, for every element type and storage order.
#pragma once

#include <type_traits>

#include "typeshard/core/element.hpp"
#include "typeshard/core/index.hpp"
#include "typeshard/cpu/gemm_blocked.hpp"
#include "typeshard/cpu/gemm_pack.hpp"
#include "typeshard/cpu/gemm_problem.hpp"
#include "typeshard/cpu/gemm_rows.hpp"
#include "typeshard/cpu/simd_isa.hpp"

namespace typeshard::detail::cpu {

template <Order A, Order B, Floating X, Floating W>
using FewRowsProduct = std::conditional_t<B == Order::k_last, DotProduct<A, X, W>, ScaledRowsProduct<A, X, W>>;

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

// Depends only on the sizes, the types and `isa`. May be 0, and `scratch` may then be null.
template <Order A, Order B, class X, class W>
Index gemm_scratch_bytes(const Gemm<X, W>& g, [[maybe_unused]] Isa isa = best_isa()) {
  if constexpr (Integer<X>) {
    return 0;
  } else {
    using FewRows = FewRowsProduct<A, B, X, W>;
    if (g.m == 0 || g.n == 0 || g.k == 0) return 0;
    return bytes_of<Wide<X>> *
           (FewRows::suits(g, isa) ? FewRows(g).scratch_elements() : BlockedProduct<A, B, X, W>(g).scratch_elements());
  }
}

// Sums in Wide<X> and rounds to X once. The order of the sum depends on the sizes and on `isa`, never on addresses.
// `scratch` is aligned to 64 bytes, holds gemm_scratch_bytes(g, isa), and need not be initialised.
template <Order A, Order B, class X, class W>
void gemm(const Gemm<X, W>& g, [[maybe_unused]] void* scratch, [[maybe_unused]] Isa isa = best_isa()) {
  if constexpr (Integer<X>) {
    integer_product<A, B>(g);
  } else {
    using FewRows = FewRowsProduct<A, B, X, W>;
    if (g.m == 0 || g.n == 0) return;
    if (g.k == 0) {
      for (Index i = 0; i < g.m && !g.accumulate; ++i) fill_zero(g.c + i * g.ldc, g.n);
      if (g.bias != nullptr) copy_block(isa, g.m, g.n, g.bias, 0, g.c, g.ldc);
    } else if (FewRows::suits(g, isa)) {
      FewRows(g).run(isa, static_cast<Wide<X>*>(scratch));
    } else {
      BlockedProduct<A, B, X, W>(g).run(isa, static_cast<Wide<X>*>(scratch));
    }
  }
}

}  // namespace typeshard::detail::cpu
