// Hashes the numbers among the members of a user's operation, and not its padding or its pointers.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "typeshard/core/element.hpp"
#include "typeshard/core/hash.hpp"
#include "typeshard/core/random.hpp"

namespace typeshard::detail {

template <class T>
concept PlainMember = std::is_scalar_v<T> || Half<T> || std::same_as<T, Key>;

// Initialises any one member: a number with all of its bits set, or with none. It converts to no aggregate, so that a
// list of these reaches into arrays and nested structs.
template <bool IsSet, std::size_t Position>
struct MemberBits {
  template <PlainMember T>
  operator T() const {
    if constexpr (std::same_as<T, Key>) {
      return Key(IsSet ? ~std::uint64_t{0} : 0);
    } else if constexpr (std::same_as<T, bool> || (std::is_enum_v<T> && !requires { T{0}; })) {
      return static_cast<T>(IsSet);
    } else if constexpr (std::is_enum_v<T>) {
      return T{static_cast<std::underlying_type_t<T>>(MemberBits{})};
    } else {
      T value{};
      if (IsSet && Scalar<T> && sizeof value <= 8) __builtin_memset(static_cast<void*>(&value), 0xff, sizeof value);
      return value;
    }
  }

  template <class T>
    requires(!PlainMember<T> && !std::is_aggregate_v<T>)
  operator T() const = delete;
};

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmissing-braces"
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"
#pragma GCC diagnostic ignored "-Wconversion"

// Up to the first member that is not plain.
template <class Op, std::size_t... N>
Digest digest_of_first(const Op& operation, std::index_sequence<N...> /*members*/) {
  if constexpr (sizeof...(N) == 0) {
    return 0;
  } else if constexpr (!requires { Op{MemberBits<true, N>{}...}; }) {
    return digest_of_first(operation, std::make_index_sequence<sizeof...(N) - 1>{});
  } else {
    // They differ in just the bits that count. Being static, they have zeros for padding.
    static const Op set{MemberBits<true, N>{}...};
    static const Op clear{MemberBits<false, N>{}...};
    const auto byte_of = [](const Op& of, std::size_t i) { return reinterpret_cast<const unsigned char*>(&of)[i]; };
    Digest digest = 0;
    for (std::size_t i = 0; i < sizeof(Op); ++i) {
      const auto counts = static_cast<Digest>(byte_of(set, i) ^ byte_of(clear, i));
      if (counts != 0) digest = mix(digest, byte_of(operation, i) & counts);
    }
    return digest;
  }
}

#pragma GCC diagnostic pop

// 0 for a class whose members cannot be listed.
template <class Op>
Digest digest_of_members(const Op& operation) {
  constexpr bool is_plain =
      std::is_aggregate_v<Op> && std::is_trivially_copyable_v<Op> && std::is_standard_layout_v<Op>;
  return digest_of_first(operation, std::make_index_sequence < is_plain && !std::is_empty_v<Op> ? 16 : 0 > {});
}

}  // namespace typeshard::detail
