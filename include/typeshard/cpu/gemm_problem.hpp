// The description of a matrix product, and what its kernels have in common.
#pragma once

#include <concepts>
#include <cstdint>

#include "typeshard/core/element.hpp"
#include "typeshard/core/index.hpp"

// Accumulators stay in registers only if the loops over them are unrolled, which -O2 does not do unasked.
#ifdef __CUDACC__
#define TYPESHARD_UNROLL _Pragma("nv_diag_suppress 1675") _Pragma("GCC unroll 16")
#else
#define TYPESHARD_UNROLL _Pragma("GCC unroll 16")
#endif

namespace typeshard::detail::cpu {

// Which dimension of a row-major operand is the contracted one: [m or n, k], or [k, m or n].
enum class Order : std::uint8_t { k_last, k_first };

template <class X, class W>
concept Multipliable = Element<X> && Element<W> && std::same_as<Wide<X>, Wide<W>>;

// C(i, j) = bias(j) + the sum over p of A(i, p) B(j, p). Each `ld` is the distance between stored rows, in elements.
// `bias` may be null. With `accumulate` it must be, and C's own value takes its place. C must not overlap the others.
template <class X, class W>
  requires Multipliable<X, W>
struct Gemm {
  Index m, n, k;
  const X* a;
  Index lda;
  const W* b;
  Index ldb;
  const Wide<X>* bias;
  X* c;
  Index ldc;
  bool accumulate = false;
};

// The address of an operand's element (i, p), where p runs along k.
template <Order O, Element T>
constexpr const T* element_at(const T* operand, Index ld, Index i, Index p) {
  return operand + (O == Order::k_last ? i * ld + p : p * ld + i);
}

inline constexpr Index cache_line = 64;

template <Element T>
inline constexpr Index bytes_of = static_cast<Index>(sizeof(T));

// Elements in a cache line, which is also the widest vector.
template <Element T>
inline constexpr Index line_of = cache_line / bytes_of<T>;

constexpr Index round_up(Index n, Index multiple) { return ceil_div(n, multiple) * multiple; }

// An odd number of whole lines, so that the rows of a scratch matrix are aligned and fall in different cache sets.
template <Element T>
constexpr Index padded_stride(Index columns) {
  return (ceil_div(columns, line_of<T>) | 1) * line_of<T>;
}

constexpr int vector_registers([[maybe_unused]] int bytes) {
#ifdef __aarch64__
  return 32;
#else
  return bytes == 64 ? 32 : 16;
#endif
}

}  // namespace typeshard::detail::cpu
