// The element types of tensors, and conversions between them.
#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include "typeshard/core/index.hpp"

namespace typeshard {
namespace detail {

TYPESHARD_HOST_DEVICE constexpr std::uint32_t bits_of(float x) { return __builtin_bit_cast(std::uint32_t, x); }
TYPESHARD_HOST_DEVICE constexpr float float_of(std::uint32_t bits) { return __builtin_bit_cast(float, bits); }

// An inexact result gets an odd last bit, so that rounding it again to 16 bits equals rounding once.
template <class From>
  requires std::is_arithmetic_v<From>
TYPESHARD_HOST_DEVICE constexpr float round_to_odd(From x) {
  if constexpr (std::same_as<From, float>) {
    return x;
  } else {
    const auto exact = static_cast<double>(x);
    const auto nearest = static_cast<float>(exact);
    const auto back = static_cast<double>(nearest);
    if (!(back < exact || back > exact)) return nearest;
    const bool grew = exact > 0 ? back > exact : back < exact;
    return float_of((bits_of(nearest) - (grew ? 1U : 0U)) | 1U);
  }
}

struct Bfloat16Format {
  TYPESHARD_HOST_DEVICE static constexpr std::uint32_t encode(float x) {
    const std::uint32_t bits = bits_of(x);
    if ((bits & 0x7fffffffU) > 0x7f800000U) return (bits >> 16U) | 0x40U;
    return (bits + 0x7fffU + ((bits >> 16U) & 1U)) >> 16U;
  }
  TYPESHARD_HOST_DEVICE static constexpr float decode(std::uint32_t bits) { return float_of(bits << 16U); }
};

struct Binary16Format {
  TYPESHARD_HOST_DEVICE static constexpr std::uint32_t encode(float x) {
    const std::uint32_t sign = (bits_of(x) >> 16U) & 0x8000U;
    const std::uint32_t magnitude = bits_of(x) & 0x7fffffffU;
    if (magnitude > 0x7f800000U) return sign | 0x7e00U;
    if (magnitude >= bits_of(65520.0F)) return sign | 0x7c00U;
    // Floats near 0.5 are spaced like subnormal halves, so the addition does the rounding.
    if (magnitude < bits_of(0x1p-14F)) return sign | (bits_of(float_of(magnitude) + 0.5F) - bits_of(0.5F));
    const std::uint32_t rebiased = magnitude - (112U << 23U);
    return sign | ((rebiased + 0xfffU + ((rebiased >> 13U) & 1U)) >> 13U);
  }
  TYPESHARD_HOST_DEVICE static constexpr float decode(std::uint32_t bits) {
    const std::uint32_t sign = (bits & 0x8000U) << 16U;
    const std::uint32_t magnitude = bits & 0x7fffU;
    if (magnitude >= 0x7c00U) return float_of(sign | 0x7f800000U | (magnitude << 13U));
    if (magnitude < 0x400U) return float_of(sign | bits_of(static_cast<float>(magnitude) * 0x1p-24F));
    return float_of(sign | ((magnitude << 13U) + (112U << 23U)));
  }
};

template <class Format>
struct Float16 {
  std::uint16_t bits;

  Float16() = default;
  template <class From>
    requires std::is_arithmetic_v<From>
  TYPESHARD_HOST_DEVICE constexpr explicit Float16(From x)
      : bits(static_cast<std::uint16_t>(Format::encode(round_to_odd(x)))) {}
  TYPESHARD_HOST_DEVICE constexpr operator float() const { return Format::decode(bits); }
};

}  // namespace detail

/// bfloat16. Widens to `float` implicitly; narrows explicitly, to the nearest even. `.bits` is the encoding.
struct bf16 : detail::Float16<detail::Bfloat16Format> {
  using Float16::Float16;
};

/// IEEE binary16, with the conversions of `bf16`.
struct f16 : detail::Float16<detail::Binary16Format> {
  using Float16::Float16;
};

namespace detail {

template <class T>
concept Half = std::same_as<T, bf16> || std::same_as<T, f16>;
template <class T>
concept Floating = Half<T> || std::same_as<T, float> || std::same_as<T, double>;
template <class T>
concept Integer = std::integral<T> && (sizeof(T) == 4 || sizeof(T) == 8) && std::same_as<T, std::remove_cv_t<T>>;
template <class T>
concept Scalar = std::is_arithmetic_v<T> || Half<T>;

}  // namespace detail

/// What a tensor can hold: `float`, `double`, `bf16`, `f16`, and 32- and 64-bit integers.
template <class T>
concept Element = detail::Floating<T> || detail::Integer<T>;

namespace detail {

// An element type as a value.
enum class DType : std::uint8_t { f32, f64, bf16, f16, i32, i64, u32, u64 };
inline constexpr std::size_t dtype_count = 8;

template <Element T>
inline constexpr DType dtype_of = std::same_as<T, float>    ? DType::f32
                                  : std::same_as<T, double> ? DType::f64
                                  : std::same_as<T, bf16>   ? DType::bf16
                                  : std::same_as<T, f16>    ? DType::f16
                                  : std::is_signed_v<T>     ? (sizeof(T) == 4 ? DType::i32 : DType::i64)
                                                            : (sizeof(T) == 4 ? DType::u32 : DType::u64);

// Returns visit(T{}), where T is the element type that `type` stands for.
template <class Visit>
auto visit_dtype(DType type, Visit visit) {
  if (type == DType::f32) return visit(float{});
  if (type == DType::f64) return visit(double{});
  if (type == DType::bf16) return visit(bf16{});
  if (type == DType::f16) return visit(f16{});
  if (type == DType::i32) return visit(std::int32_t{});
  if (type == DType::i64) return visit(std::int64_t{});
  return type == DType::u32 ? visit(std::uint32_t{}) : visit(std::uint64_t{});
}

constexpr bool is_floating(DType type) { return type <= DType::f16; }

constexpr Index size_of(DType type) {
  if (type == DType::bf16 || type == DType::f16) return 2;
  return type == DType::f32 || type == DType::i32 || type == DType::u32 ? 4 : 8;
}

constexpr const char* name_of(DType type) {
  constexpr const char* names[] = {"float", "double", "bf16", "f16", "int32", "int64", "uint32", "uint64"};
  return names[static_cast<int>(type)];
}

constexpr DType wide_type(DType floating) { return floating == DType::f64 ? floating : DType::f32; }

// The type in which arithmetic on T is done.
template <Element T>
using Wide = std::conditional_t<Half<T>, float, T>;

template <Element T>
inline constexpr Wide<T> highest = [] {
  if constexpr (Floating<T>) {
    return static_cast<Wide<T>>(__builtin_huge_valf());
  } else {
    return static_cast<T>(~std::make_unsigned_t<T>{0} >> (std::is_signed_v<T> ? 1U : 0U));
  }
}();

template <Element T>
inline constexpr Wide<T> lowest = [] {
  if constexpr (Floating<T>) {
    return -highest<T>;
  } else {
    return static_cast<T>(~highest<T>);
  }
}();

// Defined for every input: floating point saturates into integers, with NaN as 0; integers wrap.
template <Element To, Scalar From>
TYPESHARD_HOST_DEVICE constexpr To convert(From x) {
  if constexpr (std::same_as<To, From>) {
    return x;
  } else if constexpr (Half<From>) {
    return convert<To>(static_cast<float>(x));
  } else if constexpr (Integer<To> && std::floating_point<From>) {
    if (x >= static_cast<From>(highest<To>)) return highest<To>;
    if (x > static_cast<From>(lowest<To>)) return static_cast<To>(x);
    return x < 0 ? lowest<To> : To{0};
  } else {
    return static_cast<To>(x);
  }
}

}  // namespace detail
}  // namespace typeshard
