// Vectors of any element type and width: loads, stores and reductions, for kernels that `dispatch` runs.
#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include "typeshard/backend/cpu/simd_isa.hpp"
#include "typeshard/core/element.hpp"
#include "typeshard/core/index.hpp"

// Wide vectors pass only between functions that are always inlined, so no calling convention is involved. The
// warning falls on callers, even at the end of the file, so it cannot be switched back on. g++ has a note on vector
// parameters that nothing silences: take them by reference.
#pragma GCC diagnostic ignored "-Wpsabi"

namespace typeshard::detail::cpu {

template <class T, int W>
struct VectorOf {
  // g++ drops the attribute from an alias of a dependent type.
  typedef T Type __attribute__((vector_size(sizeof(T) * W)));  // NOLINT(modernize-use-using)
};

// W lanes of T. A kernel must not use one that is wider than its `Bytes`.
template <class T, int W>
using Vec = typename VectorOf<T, W>::Type;

template <class V>
concept Vector = !std::is_class_v<V> && !std::is_pointer_v<V> && requires(V v) { v[0]; };

template <Vector V>
using Lane = std::remove_cvref_t<decltype(V{}[0])>;

template <Vector V>
inline constexpr int lanes = static_cast<int>(sizeof(V) / sizeof(Lane<V>));

template <Vector To, Vector From>
TYPESHARD_INLINE To same_bits(const From& v) {
  return reinterpret_cast<To>(v);
}

template <int W, class T>
  requires std::is_arithmetic_v<T>
TYPESHARD_INLINE Vec<T, W> broadcast(T x) {
#ifdef __clang__
  return x - Vec<T, W>{};  // Adding zero instead would lose the sign of -0.
#else
  // g++ builds the plain form one lane at a time when the function that spells it lacks the instruction set.
  Vec<T, W> first{};
  first[0] = x;
  return __builtin_shuffle(first, decltype(first < first){});
#endif
}

#ifdef __x86_64__
// A function that names its instruction set cannot be forced into one that does not. These are therefore inlined
// only after their callers have been, and take references in case they are not.
TYPESHARD_AVX2 inline void decode_f16(const Vec<std::uint16_t, 8>& from, Vec<float, 8>& to) {
  asm("vcvtph2ps {%1, %0|%0, %1}" : "=x"(to) : "x"(from));
}
TYPESHARD_AVX512 inline void decode_f16(const Vec<std::uint16_t, 16>& from, Vec<float, 16>& to) {
  asm("vcvtph2ps {%1, %0|%0, %1}" : "=v"(to) : "v"(from));
}
// g++ 12 takes four instructions for these.
TYPESHARD_AVX2 inline void zero_extend(const Vec<std::uint16_t, 8>& from, Vec<std::uint32_t, 8>& to) {
  asm("vpmovzxwd {%1, %0|%0, %1}" : "=x"(to) : "x"(from));
}
TYPESHARD_AVX512 inline void zero_extend(const Vec<std::uint16_t, 16>& from, Vec<std::uint32_t, 16>& to) {
  asm("vpmovzxwd {%1, %0|%0, %1}" : "=v"(to) : "v"(from));
}
// One shuffle within the halves of a vector, where extending and shifting would take two steps and cross them.
TYPESHARD_AVX2 inline void load_bf16(const bf16* from, Vec<float, 8>& to) {
  constexpr Vec<std::uint32_t, 8> picks{0x01008080, 0x03028080, 0x05048080, 0x07068080,
                                        0x09088080, 0x0b0a8080, 0x0d0c8080, 0x0f0e8080};
  asm("vbroadcasti128 {%1, %0|%0, %1}" : "=x"(to) : "m"(*reinterpret_cast<const bf16(*)[8]>(from)));
  asm("vpshufb {%1, %0, %0|%0, %0, %1}" : "+x"(to) : "xm"(picks));
}
TYPESHARD_AVX2 inline void encode_f16(const Vec<float, 8>& from, Vec<std::uint16_t, 8>& to) {
  asm("vcvtps2ph {$0, %1, %0|%0, %1, 0}" : "=x"(to) : "x"(from));
}
TYPESHARD_AVX512 inline void encode_f16(const Vec<float, 16>& from, Vec<std::uint16_t, 16>& to) {
  asm("vcvtps2ph {$0, %1, %0|%0, %1, 0}" : "=v"(to) : "v"(from));
}
// `to` is aligned to the vector. Other threads see these stores only after fence_non_temporal_stores().
TYPESHARD_AVX2 inline void store_non_temporal(void* to, const Vec<float, 8>& v) {
  asm volatile("vmovntps {%1, %0|%0, %1}" : "=m"(*static_cast<char(*)[32]>(to)) : "x"(v));
}
TYPESHARD_AVX512 inline void store_non_temporal(void* to, const Vec<float, 16>& v) {
  asm volatile("vmovntps {%1, %0|%0, %1}" : "=m"(*static_cast<char(*)[64]>(to)) : "v"(v));
}
// Whether a kernel that holds W floats in a vector can use the functions above.
template <int W>
inline constexpr bool implies_avx2 = W == 8 || W == 16;
#else
template <int W>
inline constexpr bool implies_avx2 = false;
#endif

template <Half T, int W>
TYPESHARD_INLINE Vec<float, W> decode(const Vec<std::uint16_t, W>& halves) {
  using Floats = Vec<float, W>;
  using Bits = Vec<std::uint32_t, W>;
  if constexpr (std::same_as<T, bf16> && implies_avx2<W>) {
    Bits bits;
    zero_extend(halves, bits);
    return same_bits<Floats>(bits << 16U);
  } else if constexpr (std::same_as<T, bf16>) {
    return same_bits<Floats>(__builtin_convertvector(halves, Bits) << 16U);
  } else if constexpr (implies_avx2<W>) {
    Floats result;
    decode_f16(halves, result);
    return result;
  } else {
    const Bits bits = __builtin_convertvector(halves, Bits);
    const Bits magnitude = bits & 0x7fffU;
    const Bits normal = (magnitude << 13U) + (112U << 23U);
    const Bits subnormal = same_bits<Bits>(same_bits<Floats>(normal + (1U << 23U)) - 0x1p-14F);
    const Bits finite = magnitude < 0x400U ? subnormal : normal;
    return same_bits<Floats>((magnitude < 0x7c00U ? finite : normal | 0x7f800000U) | ((bits ^ magnitude) << 16U));
  }
}

template <Half T, int W>
TYPESHARD_INLINE Vec<std::uint16_t, W> encode(const Vec<float, W>& v) {
  using Bits = Vec<std::uint32_t, W>;
  using Halves = Vec<std::uint16_t, W>;
  if constexpr (std::same_as<T, f16> && implies_avx2<W>) {
    Halves result;
    encode_f16(v, result);
    return result;
  } else {
    const Bits bits = same_bits<Bits>(v);
    const Bits magnitude = bits & 0x7fffffffU;
    if constexpr (std::same_as<T, bf16>) {
      const Bits rounded = bits + 0x7fffU + ((bits >> 16U) & 1U);
      return __builtin_convertvector((magnitude > 0x7f800000U ? bits | 0x400000U : rounded) >> 16U, Halves);
    } else {
      const Bits rebiased = magnitude - (112U << 23U);
      const Bits subnormal = same_bits<Bits>(same_bits<Vec<float, W>>(magnitude) + 0.5F) - bits_of(0.5F);
      Bits result = (rebiased + 0xfffU + ((rebiased >> 13U) & 1U)) >> 13U;
      result = magnitude < bits_of(0x1p-14F) ? subnormal : result;
      result = magnitude >= bits_of(65520.0F) ? broadcast<W>(0x7c00U) : result;
      result = magnitude > 0x7f800000U ? broadcast<W>(0x7e00U) : result;
      return __builtin_convertvector(result | ((bits ^ magnitude) >> 16U), Halves);
    }
  }
}

// What lanes hold in memory.
template <Element T>
using StoredLane =
    std::conditional_t<Half<T>, std::uint16_t, std::conditional_t<std::same_as<T, bool>, std::uint8_t, T>>;

// Loads and stores need no alignment. They convert as the scalar types do, apart from the payload of a NaN.
template <int W, Element T>
TYPESHARD_INLINE Vec<Wide<T>, W> load(const T* from) {
#ifdef __x86_64__
  if constexpr (std::same_as<T, bf16> && W == 8) {
    Vec<float, W> values;
    load_bf16(from, values);
    return values;
  }
#endif
  Vec<StoredLane<T>, W> stored;
  __builtin_memcpy(&stored, from, sizeof stored);
  if constexpr (Half<T>) {
    return decode<T, W>(stored);
  } else if constexpr (SmallInteger<T>) {
    return __builtin_convertvector(stored, Vec<Wide<T>, W>);
  } else {
    return stored;
  }
}

template <int W, Element T>
TYPESHARD_INLINE void store(T* to, const Vec<Wide<T>, W>& v) {
  if constexpr (Half<T>) {
    const auto halves = encode<T, W>(v);
    __builtin_memcpy(static_cast<void*>(to), &halves, sizeof halves);
  } else if constexpr (SmallInteger<T>) {
    Vec<Wide<T>, W> values = v;
    if constexpr (std::same_as<T, bool>) values = -(v != 0);
    const auto narrow = __builtin_convertvector(values, Vec<StoredLane<T>, W>);
    __builtin_memcpy(to, &narrow, sizeof narrow);
  } else {
    __builtin_memcpy(to, &v, sizeof v);
  }
}

// Reads only `count` elements, from 0 to W; the other lanes hold `fill`.
template <int W, Element T>
TYPESHARD_INLINE Vec<Wide<T>, W> load_some(const T* from, Index count, Wide<T> fill) {
  Wide<T> buffer[W];
  store<W>(buffer, broadcast<W>(fill));
  for (Index i = 0; i < count; ++i) buffer[i] = from[i];  // NOLINT(bugprone-signed-char-misuse)
  return load<W>(buffer);
}

// Writes only the first `count` lanes, from 0 to W.
template <int W, Element T>
TYPESHARD_INLINE void store_some(T* to, Index count, const Vec<Wide<T>, W>& v) {
  T buffer[W];
  store<W>(buffer, v);
  for (Index i = 0; i < count; ++i) to[i] = buffer[i];
}

template <int Which, Vector V>
TYPESHARD_INLINE Vec<Lane<V>, lanes<V> / 2> half_of(const V& v) {
  Vec<Lane<V>, lanes<V> / 2> half;
  __builtin_memcpy(&half, reinterpret_cast<const char*>(&v) + Which * sizeof half, sizeof half);
  return half;
}

// Adds in a fixed order. Integers wrap.
template <Vector V>
TYPESHARD_INLINE Lane<V> horizontal_sum(const V& v) {
  if constexpr (std::signed_integral<Lane<V>>) {
    return static_cast<Lane<V>>(horizontal_sum(same_bits<Vec<std::make_unsigned_t<Lane<V>>, lanes<V>>>(v)));
  } else if constexpr (lanes<V> == 2) {
    return v[0] + v[1];
  } else {
    return horizontal_sum(half_of<0>(v) + half_of<1>(v));
  }
}

// Lane by lane; NaN where either is.
template <Vector V>
TYPESHARD_INLINE V vmax(const V& a, const V& b) {
  const V larger = a > b ? a : b;
  if constexpr (std::integral<Lane<V>>) {
    return larger;
  } else {
    // Choosing `a` itself would let g++ merge the two comparisons, which it then does lane by lane.
    return a == a ? larger : -a;  // NOLINT(misc-redundant-expression)
  }
}

// NaN if any lane is.
template <Vector V>
TYPESHARD_INLINE Lane<V> horizontal_max(const V& v) {
  if constexpr (lanes<V> == 2) {
    return vmax(v, V{v[1], v[0]})[0];
  } else {
    return horizontal_max(vmax(half_of<0>(v), half_of<1>(v)));
  }
}

}  // namespace typeshard::detail::cpu
