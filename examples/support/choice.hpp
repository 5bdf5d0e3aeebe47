// Reads a config setting that must be one of a list of supported names.
#pragma once

#include <cstddef>
#include <initializer_list>
#include <string>
#include <string_view>

#include "typeshard/io/config.hpp"

namespace example {

// The position of the value among `names`. Any other value is refused, never ignored.
inline std::size_t choice_index(const typeshard::JsonConfig& value, std::initializer_list<std::string_view> names) {
  const auto given = value.as<std::string>("");
  std::string list;
  std::size_t index = 0;
  for (const std::string_view name : names) {
    if (name == given) return index;
    list.append(index++ == 0 ? "" : ", ").append(name);
  }
  value.refuse("only " + list + (names.size() == 1 ? " is" : " are") + " supported");
}

inline std::string choice(const typeshard::JsonConfig& value, std::initializer_list<std::string_view> names) {
  return std::string(names.begin()[choice_index(value, names)]);
}

}  // namespace example
