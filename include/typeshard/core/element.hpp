// The element types of tensors, and conversions between them.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string>
#include <type_traits>

#include "typeshard/core/complex.hpp"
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
// Also the character types, and bool.
template <class T>
concept SmallInteger = std::integral<T> && sizeof(T) < 4;
template <class T>
concept Integral = Integer<T> || SmallInteger<T>;
template <class T>
concept Scalar = std::is_arithmetic_v<T> || Half<T>;
template <class T>
concept ScalarOrComplex = Scalar<T> || AnyComplex<T>;

// An empty class is more likely a placement, written where the element type belongs.
template <class T>
inline constexpr bool is_plain_data = std::is_trivially_copyable_v<T> && !std::is_empty_v<T> && alignof(T) <= 64;

}  // namespace detail

/// What a tensor can hold: any number, enum or trivially copyable struct that is aligned to at most 64 bytes.
/// Arithmetic is for numbers, and most of it for `float`, `double`, `bf16`, `f16`, and 32- and 64-bit integers.
template <class T>
concept Element =
    std::same_as<T, std::remove_cv_t<T>> && (std::is_arithmetic_v<T> || std::is_enum_v<T> ||
                                             ((std::is_class_v<T> || std::is_union_v<T>) && detail::is_plain_data<T>));

namespace detail {

// An element type as a value. One that is no number is `opaque` or `padded`, plus 256 times its size.
enum class DType : std::uint64_t {
  f32,
  f64,
  bf16,
  f16,
  i32,
  i64,
  u32,
  u64,
  i8,
  i16,
  u8,
  u16,
  boolean,
  c64,
  c128,
  opaque,
  padded
};

// A set of kinds of element types.
using Kinds = unsigned;

namespace kinds {
inline constexpr Kinds floating = 1, integer = 2, small_integer = 4, boolean = 8, complex = 16, opaque = 32;
inline constexpr Kinds standard = floating | integer;
inline constexpr Kinds ordered = standard | small_integer | boolean;
inline constexpr Kinds arithmetic = standard | small_integer | complex;
inline constexpr Kinds numbers = ordered | complex;
inline constexpr Kinds all = numbers | opaque;
}  // namespace kinds

struct NumberType {
  const char* name;
  Index size;
  Kinds kind;
  // The encodings of its least and greatest values.
  std::uint64_t lowest = 0, highest = 0;
};

// In the order of DType.
inline constexpr NumberType number_types[] = {
    {"float", 4, kinds::floating, 0xff800000U, 0x7f800000U},
    {"double", 8, kinds::floating, 0xfff0000000000000U, 0x7ff0000000000000U},
    {"bf16", 2, kinds::floating, 0xff80U, 0x7f80U},
    {"f16", 2, kinds::floating, 0xfc00U, 0x7c00U},
    {"int32", 4, kinds::integer, 0x80000000U, INT32_MAX},
    {"int64", 8, kinds::integer, 0x8000000000000000U, INT64_MAX},
    {"uint32", 4, kinds::integer, 0, UINT32_MAX},
    {"uint64", 8, kinds::integer, 0, UINT64_MAX},
    {"int8", 1, kinds::small_integer, 0x80U, INT8_MAX},
    {"int16", 2, kinds::small_integer, 0x8000U, INT16_MAX},
    {"uint8", 1, kinds::small_integer, 0, UINT8_MAX},
    {"uint16", 2, kinds::small_integer, 0, UINT16_MAX},
    {"bool", 1, kinds::boolean, 0, 1},
    {"complex<float>", 8, kinds::complex},
    {"complex<double>", 16, kinds::complex},
};

constexpr bool is_number(DType type) { return type < DType::opaque; }
constexpr const NumberType& number_type(DType type) { return number_types[static_cast<std::size_t>(type)]; }

constexpr bool is_one_of(DType type, Kinds set) {
  return ((is_number(type) ? number_type(type).kind : kinds::opaque) & set) != 0;
}
constexpr bool is_floating(DType type) { return is_one_of(type, kinds::floating); }
constexpr bool is_integral(DType type) { return is_one_of(type, kinds::ordered & ~kinds::floating); }
constexpr bool is_complex(DType type) { return is_one_of(type, kinds::complex); }
constexpr bool is_half(DType type) { return type == DType::bf16 || type == DType::f16; }
constexpr bool is_unsigned(DType type) { return is_integral(type) && number_type(type).lowest == 0; }
// Equal values of such a type may differ in some bytes.
constexpr bool is_padded(DType type) { return static_cast<DType>(static_cast<Index>(type) % 256) == DType::padded; }

constexpr Index size_of(DType type) {
  return is_number(type) ? number_type(type).size : static_cast<Index>(type) / 256;
}

// The type of a complex number's two parts; any other type is its own.
constexpr DType part_type(DType type) {
  return !is_complex(type) ? type : (type == DType::c64 ? DType::f32 : DType::f64);
}

inline std::string name_of(DType type) {
  return is_number(type) ? number_type(type).name : "opaque<" + std::to_string(size_of(type)) + '>';
}

// Stands for any type of this size that is no number.
template <std::size_t Size>
struct Opaque {
  unsigned char bytes[Size];
};

// False, or no constant expression, if T has padding, or members such as pointers whose bytes a compiler will not show.
template <class T>
constexpr bool keeps_every_byte() {
  Opaque<sizeof(T)> ones{};
  for (unsigned char& byte : ones.bytes) byte = 1;
  const auto copy = __builtin_bit_cast(Opaque<sizeof(T)>, __builtin_bit_cast(T, ones));
  std::size_t kept = 0;
  for (const unsigned char byte : copy.bytes) kept += byte == 1 ? 1 : 0;
  return kept == sizeof(T);
}

// The standard's trait is false for every struct that holds a float.
template <class T>
concept WithoutPadding = std::has_unique_object_representations_v<T> ||
                         (sizeof(T) <= 4096 && requires { typename std::enable_if_t<keeps_every_byte<T>()>; });

template <Element T>
inline constexpr DType dtype_of = [] {
  if constexpr (Half<T>) {  // NOLINT(bugprone-branch-clone)
    return std::same_as<T, bf16> ? DType::bf16 : DType::f16;
  } else if constexpr (Floating<T>) {
    return sizeof(T) == 4 ? DType::f32 : DType::f64;
  } else if constexpr (Integer<T>) {
    if (sizeof(T) == 4) return std::is_signed_v<T> ? DType::i32 : DType::u32;
    return std::is_signed_v<T> ? DType::i64 : DType::u64;
  } else if constexpr (SmallInteger<T>) {
    if (sizeof(T) == 2) return std::is_signed_v<T> ? DType::i16 : DType::u16;
    return std::same_as<T, bool> ? DType::boolean : (std::is_signed_v<T> ? DType::i8 : DType::u8);
  } else if constexpr (AnyComplex<T>) {
    return sizeof(T) == 8 ? DType::c64 : DType::c128;
  } else {
    return DType{256 * sizeof(T) + static_cast<std::size_t>(WithoutPadding<T> ? DType::opaque : DType::padded)};
  }
}();

// Returns visit(T{}), where T is the real number type that `type` stands for.
template <class Visit>
auto visit_dtype(DType type, Visit visit) {
  if (type == DType::f32) return visit(float{});
  if (type == DType::f64) return visit(double{});
  if (type == DType::bf16) return visit(bf16{});
  if (type == DType::f16) return visit(f16{});
  if (type == DType::i32) return visit(std::int32_t{});
  if (type == DType::i64) return visit(std::int64_t{});
  if (type == DType::u32) return visit(std::uint32_t{});
  if (type == DType::u64) return visit(std::uint64_t{});
  if (type == DType::i8) return visit(std::int8_t{});
  if (type == DType::i16) return visit(std::int16_t{});
  // A bool is 0 or 1 in one byte.
  return type == DType::u16 ? visit(std::uint16_t{}) : visit(std::uint8_t{});
}

// All of its bytes are 0. T need not have a default constructor.
template <Element T>
T zeroed() {
  return __builtin_bit_cast(T, Opaque<sizeof(T)>{});
}

constexpr DType wide_type(DType floating) { return floating == DType::f64 ? floating : DType::f32; }

// The type in which arithmetic on T is done.
template <Element T>
using Wide = std::conditional_t<Half<T>, float, std::conditional_t<SmallInteger<T>, std::int32_t, T>>;

template <Element T>
inline constexpr Wide<T> highest = [] {
  if constexpr (Floating<T>) {
    return static_cast<Wide<T>>(__builtin_huge_valf());
  } else {
    return static_cast<Wide<T>>(number_type(dtype_of<T>).highest);
  }
}();

template <Element T>
inline constexpr Wide<T> lowest = [] {
  if constexpr (Floating<T>) {
    return -highest<T>;
  } else {
    return static_cast<Wide<T>>(std::is_signed_v<T> ? ~highest<T> : 0);
  }
}();

// Defined for every input: floating point saturates into integers, with NaN as 0; integers wrap; a bool is x != 0.
template <Element To, ScalarOrComplex From>
TYPESHARD_HOST_DEVICE constexpr To convert(From x) {
  if constexpr (std::same_as<To, From>) {
    return x;
  } else if constexpr (Half<From>) {
    return convert<To>(static_cast<float>(x));
  } else if constexpr (AnyComplex<From>) {
    return {convert<RealPart<To>>(x.real()), convert<RealPart<To>>(x.imag())};
  } else if constexpr (Integral<To> && !std::same_as<To, bool> && std::floating_point<From>) {
    if (x >= static_cast<From>(highest<To>)) return static_cast<To>(highest<To>);
    if (x > static_cast<From>(lowest<To>)) return static_cast<To>(x);
    return x < 0 ? static_cast<To>(lowest<To>) : To{0};
  } else {
    return static_cast<To>(x);
  }
}

}  // namespace detail
}  // namespace typeshard
