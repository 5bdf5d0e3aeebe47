// Reads JSON files, such as a model's config.json, as Python, editors and Windows write them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "typeshard/core/index.hpp"
#include "typeshard/io/file.hpp"
#include "typeshard/io/json_parser.hpp"

namespace typeshard::detail {

inline void append_utf8(std::string& text, std::uint32_t code) {
  constexpr std::uint32_t leads[] = {0x00, 0xc0, 0xe0, 0xf0};
  unsigned rest = 0;
  for (const std::uint32_t bound : {0x80U, 0x800U, 0x10000U}) rest += code >= bound ? 1U : 0U;
  text += static_cast<char>(leads[rest] | (code >> (6 * rest)));
  while (rest-- > 0) text += static_cast<char>(0x80U | ((code >> (6 * rest)) & 0x3fU));
}

// JSON starts with an ASCII character, so UTF-16 shows in the first two bytes even without a byte-order mark.
inline std::string json_as_utf8(std::string bytes, const std::string& file) {
  if (bytes.size() < 2) return bytes;
  const bool big_endian = bytes.starts_with("\xfe\xff") || bytes[0] == '\0';
  if (!big_endian && !bytes.starts_with("\xff\xfe") && bytes[1] != '\0') return bytes;
  if (bytes.size() % 2 != 0) throw_file_error(file, "is neither UTF-8 nor UTF-16 text");

  const auto unit = [&](std::size_t at) {
    const std::uint32_t first = static_cast<unsigned char>(bytes[at]);
    const std::uint32_t second = static_cast<unsigned char>(bytes[at + 1]);
    return big_endian ? (first << 8U) | second : (second << 8U) | first;
  };
  std::string text;
  for (std::size_t at = 0; at < bytes.size(); at += 2) {
    std::uint32_t code = unit(at);
    // Half a surrogate pair is passed on, for the parser to refuse with its line.
    if ((code & 0xfc00U) == 0xd800U && at + 2 < bytes.size() && (unit(at + 2) & 0xfc00U) == 0xdc00U) {
      at += 2;
      code = 0x10000U + ((code & 0x3ffU) << 10U) + (unit(at) & 0x3ffU);
    }
    append_utf8(text, code);
  }
  return text;
}

// Takes UTF-8 and UTF-16, NaN and Infinity. A whole number such as 768.0 or 7.68e2 comes back as an integer.
inline Json read_json(const std::filesystem::path& path) {
  const InputFile file(path.string());
  file.refuse_lfs_pointer();
  if (file.size() > max_json_bytes) {
    throw_file_error(file.path(), "has " + std::to_string(file.size()) + " bytes, but the limit for JSON is " +
                                      std::to_string(max_json_bytes));
  }
  return JsonParser::parse(json_as_utf8(file.read_text(0, file.size()), file.path()), file.path(), JsonDialect::python);
}

inline bool is_index(const Json& value) {
  return value.is_number_unsigned() ? value.get<std::uint64_t>() <= INT64_MAX : value.is_number_integer();
}

template <class T>
concept JsonScalar =
    std::same_as<T, bool> || std::same_as<T, Index> || std::same_as<T, double> || std::same_as<T, std::string>;

// What a T is called in errors, if `value` is not one; else null. Json::get would cut 768.5 to 768 without a word.
template <JsonScalar T>
const char* expected_instead(const Json* value) {
  const bool present = value != nullptr;
  if constexpr (std::same_as<T, bool>) {
    return present && value->is_boolean() ? nullptr : "true or false";
  } else if constexpr (std::same_as<T, Index>) {
    return present && is_index(*value) ? nullptr : "an integer";
  } else if constexpr (std::same_as<T, double>) {
    return present && value->is_number() ? nullptr : "a number";
  } else {
    return present && value->is_string() ? nullptr : "a string";
  }
}

[[noreturn]] inline void throw_unexpected(const std::string& file, const std::string& key, const std::string& expected,
                                          const Json* value) {
  throw_file_error(file, "expected " + expected + " for " + (key.empty() ? "the whole file" : in_quotes(key)) +
                             ", but " + (value != nullptr ? "found " + describe_json(*value) : "it is missing"));
}

template <JsonScalar T>
T json_field(const Json& object, const std::string& key, const std::filesystem::path& file) {
  const auto field = object.find(key);
  const Json* value = field == object.end() ? nullptr : &*field;
  if (const char* expected = expected_instead<T>(value)) throw_unexpected(file.string(), key, expected, value);
  return value->template get<T>();
}

// As above, with `fallback` for a key that is absent or null.
template <JsonScalar T>
T json_field(const Json& object, const std::string& key, const std::filesystem::path& file, T fallback) {
  const auto field = object.find(key);
  return field == object.end() || field->is_null() ? fallback : json_field<T>(object, key, file);
}

}  // namespace typeshard::detail
