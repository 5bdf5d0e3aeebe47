// The few elements that a thread holds in registers: their 16-byte loads and stores, and their conversions.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "typeshard/backend/cuda/grid.hpp"
#include "typeshard/core/element.hpp"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

// Arrays stay in registers only if every loop over them is unrolled.
#ifdef __CUDA_ARCH__
#define TYPESHARD_EACH_LANE _Pragma("unroll")
#else
#define TYPESHARD_EACH_LANE
#endif

namespace typeshard::detail::gpu {

// Enough elements that the narrowest of these types fills 16 bytes.
template <Element... T>
inline constexpr int lanes_for = [] {
  Index narrowest = 16;
  ((narrowest = min(narrowest, sizeof(T))), ...);
  return static_cast<int>(16 / narrowest);
}();

template <class T, int W>
struct Pack {
  T at[to_size(W)];
};

// The portable conversions of f16 branch, which a memory-bound kernel would notice.
template <Element T>
__device__ __forceinline__ Wide<T> widen(T x) {
#ifdef __CUDA_ARCH__
  if constexpr (std::same_as<T, f16>) return __half2float(__ushort_as_half(x.bits));
#endif
  return x;
}

template <Element T, Element From>
__device__ __forceinline__ T narrow(From x) {
#ifdef __CUDA_ARCH__
  if constexpr (std::same_as<T, f16> && std::same_as<From, float>) {
    f16 result;
    result.bits = __half_as_ushort(__float2half_rn(x));
    return result;
  }
#endif
  return convert<T>(x);
}

TYPESHARD_HOST_DEVICE inline bool is_aligned(const void* address, Index bytes) {
  return reinterpret_cast<std::uintptr_t>(address) % to_size(bytes) == 0;
}

// W elements as they lie in memory. Reading several of these before widening any keeps all their loads in flight.
template <int W, Element T>
struct Stored {
  static constexpr int count = W / lanes_for<T>;
  uint4 words[to_size(count)];

  __device__ __forceinline__ void set(const Pack<T, W>& elements) {
    memcpy(static_cast<void*>(words), &elements, sizeof elements);
  }

  // These two take an address that is a multiple of 16.
  __device__ __forceinline__ void read(const T* from) {
    TYPESHARD_EACH_LANE
    for (int i = 0; i < count; ++i) words[i] = reinterpret_cast<const uint4*>(from)[i];
  }

  __device__ __forceinline__ void write(T* to) const {
    TYPESHARD_EACH_LANE
    for (int i = 0; i < count; ++i) reinterpret_cast<uint4*>(to)[i] = words[i];
  }

  __device__ __forceinline__ Pack<Wide<T>, W> widened() const {
    Pack<T, W> elements;
    memcpy(&elements, static_cast<const void*>(words), sizeof elements);
    Pack<Wide<T>, W> pack;
    TYPESHARD_EACH_LANE
    for (int i = 0; i < W; ++i) pack.at[i] = widen(elements.at[i]);
    return pack;
  }
};

// `left` elements remain, at least one; if they are too few, the other lanes repeat the first.
template <int W, Element T>
__device__ __forceinline__ Stored<W, T> read(const T* from, Index left) {
  Stored<W, T> stored;
  if (left >= W && is_aligned(from, 16)) {
    stored.read(from);
  } else {
    Pack<T, W> elements;
    elements.at[0] = from[0];
    TYPESHARD_EACH_LANE
    for (int i = 1; i < W; ++i) elements.at[i] = i < left ? from[i] : elements.at[0];
    stored.set(elements);
  }
  return stored;
}

// `left` elements remain; if they are too few, the other lanes hold `fill`.
template <int W, Element T>
__device__ __forceinline__ Pack<Wide<T>, W> load(const T* from, Index left, Wide<T> fill = {}) {
  if (left >= W && is_aligned(from, 16)) return read<W>(from, left).widened();
  Pack<Wide<T>, W> pack;
  TYPESHARD_EACH_LANE
  for (int i = 0; i < W; ++i) pack.at[i] = i < left ? widen(from[i]) : fill;
  return pack;
}

// One instruction rounds two floats to 16 bits.
template <Element T, Element From, int W>
__device__ __forceinline__ Pack<T, W> narrowed(const Pack<From, W>& pack) {
  Pack<T, W> elements;
#ifdef __CUDA_ARCH__
  if constexpr (Half<T> && std::same_as<From, float>) {
    TYPESHARD_EACH_LANE
    for (int i = 0; i < W; i += 2) {
      if constexpr (std::same_as<T, bf16>) {
        const __nv_bfloat162_raw pair = __floats2bfloat162_rn(pack.at[i], pack.at[i + 1]);
        memcpy(elements.at + i, &pair, sizeof pair);
      } else {
        const __half2_raw pair = __floats2half2_rn(pack.at[i], pack.at[i + 1]);
        memcpy(elements.at + i, &pair, sizeof pair);
      }
    }
  } else
#endif
  {
    TYPESHARD_EACH_LANE
    for (int i = 0; i < W; ++i) elements.at[i] = narrow<T>(pack.at[i]);
  }
  return elements;
}

template <Element T, Element From, int W>
__device__ __forceinline__ void store(T* to, Index left, const Pack<From, W>& pack) {
  const Pack<T, W> elements = narrowed<T>(pack);
  if (left >= W && is_aligned(to, 16)) {
    Stored<W, T> stored;
    stored.set(elements);
    stored.write(to);
  } else {
    TYPESHARD_EACH_LANE
    for (int i = 0; i < W; ++i) {
      if (i < left) to[i] = elements.at[i];
    }
  }
}

}  // namespace typeshard::detail::gpu
