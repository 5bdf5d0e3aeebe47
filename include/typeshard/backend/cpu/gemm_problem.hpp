// The description of a matrix product, and what its kernels have in common.
#pragma once

#include <concepts>
#include <cstdint>

#include "typeshard/backend/cpu/simd_isa.hpp"
#include "typeshard/backend/cpu/team.hpp"
#include "typeshard/core/element.hpp"
#include "typeshard/core/index.hpp"

namespace typeshard::detail::cpu {

// Which dimension of a row-major operand is the contracted one: [m or n, k], or [k, m or n].
enum class Order : std::uint8_t { k_last, k_first };

// C(i, j) = bias(j) + the sum over p of A(i, p) B(j, p). Each `ld` is the distance between stored rows, in elements.
// `bias` may be null. With `accumulate` it must be, and C's own value takes its place. C must not overlap the others.
template <Element X, Element W>
  requires std::same_as<Wide<X>, Wide<W>>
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
  // Allows a float A to be rounded to bf16, where B is bf16 and that is quicker.
  bool rounds_a = false;
  // At most so many threads share the work.
  Index threads = team_size();
};

// How threads can share a kernel's work: in multiples of so many rows and columns of C. Each thread reads its part of
// A once more, which costs as much as `columns_for_a` more columns would.
struct Sharing {
  Index rows, columns;
  Index columns_for_a;
};

// The address of an operand's element (i, p), where p runs along k.
template <Order O, Element T>
constexpr const T* element_at(const T* operand, Index ld, Index i, Index p) {
  return operand + (O == Order::k_last ? i * ld + p : p * ld + i);
}

inline constexpr Index cache_line = 64;

// The address may lie outside the object: a prefetch never faults.
template <int Locality = 3>
TYPESHARD_INLINE void prefetch(const void* base, Index bytes) {
  const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(base) + static_cast<std::uintptr_t>(bytes);
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, Locality);  // NOLINT(performance-no-int-to-ptr)
}

template <Element T>
inline constexpr Index bytes_of = static_cast<Index>(sizeof(T));

// Elements in a cache line, which is also the widest vector.
template <Element T>
inline constexpr Index line_of = cache_line / bytes_of<T>;

constexpr Index round_up(Index n, Index multiple) { return ceil_div(n, multiple) * multiple; }

// An odd number of whole lines, so that the rows of a workspace matrix are aligned and fall in different cache sets.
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

// A tile of `tile_rows` rows of one panel takes three quarters of the registers.
inline constexpr int tile_rows = 6;
constexpr int tile_vectors(int bytes) { return vector_registers(bytes) / 8; }

template <Element T>
constexpr Index panel_width(Isa isa) {
  return tile_vectors(vector_bytes(isa)) * vector_bytes(isa) / bytes_of<T>;
}

// A multiple of every instruction set's panel width.
template <Element T>
inline constexpr Index widest_panel = 256 / bytes_of<T>;

// Cuts `size` into equal blocks of about `most` or less, so that the last is not too thin to repay its overheads.
constexpr Index even_block(Index size, Index most, Index multiple) {
  return round_up(size <= most ? size : ceil_div(size, ceil_div(size, most)), multiple);
}

}  // namespace typeshard::detail::cpu
