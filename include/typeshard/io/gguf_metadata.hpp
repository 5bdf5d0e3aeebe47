// The metadata of a GGUF file: its keys, and their values as C++ types.
#pragma once

#include <bit>
#include <concepts>
#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "typeshard/core/index.hpp"
#include "typeshard/io/file.hpp"

namespace typeshard::detail {

enum class GgufKind : std::uint8_t { natural, integer, real, boolean, string, array };

struct GgufValueType {
  const char* name;
  GgufKind kind;
  // For a string or an array, the least that it takes.
  Index bytes;
};

// In the order of their ids.
inline constexpr GgufValueType gguf_value_types[] = {
    {"UINT8", GgufKind::natural, 1}, {"INT8", GgufKind::integer, 1},   {"UINT16", GgufKind::natural, 2},
    {"INT16", GgufKind::integer, 2}, {"UINT32", GgufKind::natural, 4}, {"INT32", GgufKind::integer, 4},
    {"FLOAT32", GgufKind::real, 4},  {"BOOL", GgufKind::boolean, 1},   {"STRING", GgufKind::string, 8},
    {"ARRAY", GgufKind::array, 12},  {"UINT64", GgufKind::natural, 8}, {"INT64", GgufKind::integer, 8},
    {"FLOAT64", GgufKind::real, 8}};

template <class T>
concept GgufScalar = std::integral<T> || std::floating_point<T> || std::same_as<T, std::string>;

template <class T>
concept GgufValue =
    GgufScalar<T> || (GgufScalar<typename T::value_type> && std::same_as<T, std::vector<typename T::value_type>>);

// Values stay in the header's bytes until they are asked for, so a vocabulary costs one allocation.
struct GgufMetadata {
  struct Entry {
    // Of the elements, for an array.
    GgufValueType type;
    bool is_array = false;
    Index count = 1;
    // Of the first element in `header`.
    Index position = 0;
  };

  std::string file;
  std::string header;
  std::map<std::string, Entry, std::less<>> entries;

  [[noreturn]] void refuse(std::string_view key, const std::string& problem) const {
    throw_file_error(file, "key " + in_quotes(key) + ' ' + problem);
  }

  template <GgufValue T>
  T get(std::string_view key) const {
    const auto found = entries.find(key);
    if (found == entries.end()) refuse(key, "is missing");
    const Entry& entry = found->second;
    const char* at = header.data() + entry.position;
    if constexpr (GgufScalar<T>) {
      require_type<T>(key, entry, false);
      return take<T>(key, entry.type, at);
    } else {
      using Item = typename T::value_type;
      require_type<Item>(key, entry, true);
      T values;
      values.reserve(to_size(entry.count));
      for (Index i = 0; i < entry.count; ++i) values.push_back(take<Item>(key, entry.type, at));
      return values;
    }
  }

  template <GgufValue T>
  T get(std::string_view key, T fallback) const {
    return entries.contains(key) ? get<T>(key) : std::move(fallback);
  }

 private:
  template <GgufScalar T>
  void require_type(std::string_view key, const Entry& entry, bool is_array) const {
    const GgufKind kind = entry.type.kind;
    const auto [fits, expected] = std::same_as<T, bool>    ? std::pair(kind == GgufKind::boolean, "BOOL")
                                  : std::integral<T>       ? std::pair(kind <= GgufKind::integer, "an integer type")
                                  : std::floating_point<T> ? std::pair(kind <= GgufKind::real, "a number type")
                                                           : std::pair(kind == GgufKind::string, "STRING");
    if (fits && entry.is_array == is_array) return;
    refuse(key, join({"is ", entry.is_array ? "an array of " : "of type ", entry.type.name, "; expected ",
                      is_array ? "an array of " : "", expected}));
  }

  template <GgufScalar T, std::integral Stored>
  T fitted(std::string_view key, Stored value) const {
    if constexpr (std::integral<T> && !std::same_as<T, bool>) {
      if (!std::in_range<T>(value)) refuse(key, "holds " + std::to_string(value) + ", which is out of range");
    }
    return static_cast<T>(value);
  }

  template <GgufScalar T>
  T take(std::string_view key, const GgufValueType& type, const char*& at) const {
    std::uint64_t bits = 0;
    std::memcpy(&bits, std::exchange(at, at + type.bytes), to_size(type.bytes));
    if constexpr (std::same_as<T, std::string>) {
      return {std::exchange(at, at + bits), bits};
    } else {
      if constexpr (std::floating_point<T>) {
        if (type.kind == GgufKind::real) {
          return static_cast<T>(type.bytes == 4 ? std::bit_cast<float>(static_cast<std::uint32_t>(bits))
                                                : std::bit_cast<double>(bits));
        }
      }
      if (type.kind != GgufKind::integer) return fitted<T>(key, bits);
      const Index unused = 64 - 8 * type.bytes;
      return fitted<T>(key, static_cast<std::int64_t>(bits << unused) >> unused);
    }
  }
};

}  // namespace typeshard::detail
