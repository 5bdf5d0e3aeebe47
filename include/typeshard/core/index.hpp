// The size type, and the limits that fix the capacity of every layout value.
#pragma once

#include <cstddef>
#include <cstdint>

#include "typeshard/version.hpp"

// Marks code that CUDA kernels share with the host.
#ifdef __CUDACC__
#define TYPESHARD_HOST_DEVICE __host__ __device__
#else
#define TYPESHARD_HOST_DEVICE
#endif

// Accumulators stay in registers only if the loops over them are unrolled, which -O2 does not do unasked.
#ifdef __CUDACC__
#define TYPESHARD_UNROLL _Pragma("nv_diag_suppress 1675") _Pragma("GCC unroll 16")
#else
#define TYPESHARD_UNROLL _Pragma("GCC unroll 16")
#endif

namespace typeshard {

/// A size, an offset or a position.
using Index = std::int64_t;

/// An extent or an axis size that is known only at run time. Compiler messages show it as -1.
inline constexpr Index dyn = -1;

namespace detail {

inline constexpr int max_dims = 6;
inline constexpr int max_axes = 5;
inline constexpr Index max_ranks = Index{1} << 20;
// Leaves room to count the bytes of any element type, twice over, in an Index.
inline constexpr Index max_elements = Index{1} << 58;

// <algorithm> is not worth its build time for these.
TYPESHARD_HOST_DEVICE constexpr Index min(Index a, Index b) { return a < b ? a : b; }
TYPESHARD_HOST_DEVICE constexpr Index max(Index a, Index b) { return a < b ? b : a; }
TYPESHARD_HOST_DEVICE constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
TYPESHARD_HOST_DEVICE constexpr std::size_t to_size(Index n) { return static_cast<std::size_t>(n); }

}  // namespace detail
}  // namespace typeshard
