// Parses JSON within fixed limits, and reads typed fields, with errors that name the file.
#pragma once

#if !__has_include(<nlohmann/json.hpp>)
#error "typeshard: files need nlohmann-json; install it, and depend on typeshard-safetensors or typeshard::safetensors"
#include <nlohmann-json>  // Stops g++, which is silent about a file that __has_include has missed.
#endif

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <set>
#include <sstream>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "typeshard/core/index.hpp"
#include "typeshard/io/file.hpp"

namespace typeshard::detail {

using Json = nlohmann::json;

inline constexpr Index max_json_bytes = 100'000'000;
inline constexpr Index max_json_values = 4'000'000;
inline constexpr int max_json_depth = 64;

// Standard JSON in UTF-8, without duplicate keys. `origin` names the text in errors.
inline Json parse_json(const std::string& text, const std::string& origin) {
  // nlohmann-json would take a zero byte for the end of the text.
  if (text.find('\0') != std::string::npos) {
    throw_file_error(origin, "has a zero byte, as UTF-16 and binary files do; JSON must be saved as UTF-8");
  }
  std::istringstream stream(text);
  const auto refuse = [&](const std::string& problem) {
    const Index consumed = stream.rdbuf()->pubseekoff(0, std::ios::cur, std::ios::in);
    const Index line = 1 + std::count(text.begin(), text.begin() + max(consumed - 1, 0), '\n');
    throw_file_error(origin, join({"line ", line, ": ", problem}));
  };

  using Event = Json::parse_event_t;
  std::vector<std::set<std::string>> keys;
  Index values = 0;
  const auto check = [&](int depth, Event event, const Json& parsed) {
    if (event == Event::object_start) keys.emplace_back();
    if (event == Event::object_end) keys.pop_back();
    if (event == Event::key && !keys.back().insert(parsed.get<std::string>()).second) {
      refuse("the key " + in_quotes(parsed.get<std::string>()) + " appears twice");
    }
    const bool opens = event == Event::object_start || event == Event::array_start;
    if (opens && depth >= max_json_depth) refuse(join({"nested more than ", max_json_depth, " deep, the limit"}));
    if (opens || event == Event::value) ++values;
    if (values > max_json_values) refuse(join({"more than ", max_json_values, " values, the limit"}));
    return opens || event == Event::key;
  };
  try {
    // This pass discards each value: with a callback, nlohmann-json takes quadratic time to keep many objects.
    std::ignore = Json::parse(stream, check);
  } catch (const Json::exception& error) {
    // The message starts with nlohmann-json's own error number and position.
    const std::string_view what = error.what();
    const std::size_t colon = what.find(": ");
    refuse(printable(what.substr((colon == std::string_view::npos ? what.find("] ") : colon) + 2)) +
           (what.find("ill-formed UTF-8") == std::string_view::npos ? "" : "; JSON must be saved as UTF-8"));
  }
  return Json::parse(stream.seekg(0));
}

// Python writes NaN and Infinity, which nlohmann-json cannot parse. Each becomes a string such as "\u0000NaN".
inline std::string quote_non_finite(std::string_view text) {
  std::string quoted;
  std::size_t copied = 0;
  bool in_string = false;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    if (c == '"') in_string = !in_string;
    if (in_string && c == '\\') ++at;
    const std::string_view word = c == 'N' ? "NaN" : c == 'I' ? "Infinity" : c == '-' ? "-Infinity" : "";
    if (in_string || word.empty() || at < copied || !text.substr(at).starts_with(word)) continue;
    quoted.append(text.substr(copied, at - copied)).append(R"("\u0000)").append(word) += '"';
    copied = at + word.size();
  }
  return quoted.append(text.substr(copied));
}

// Turns the strings of `quote_non_finite` back into numbers, and whole numbers such as 768.0 into integers.
inline void convert_numbers(Json& value) {
  if (value.is_structured()) {
    for (Json& item : value) convert_numbers(item);
  } else if (value.is_number_float()) {
    const auto number = value.get<double>();
    if (std::abs(number) < 0x1p53 && std::trunc(number) == number) value = static_cast<Index>(number);
  } else if (const auto* text = value.get_ptr<const std::string*>(); text != nullptr && text->starts_with('\0')) {
    const std::string word = text->substr(1);
    if (word == "NaN" || word == "Infinity" || word == "-Infinity") value = std::strtod(word.c_str(), nullptr);
  }
}

// A file as Python's json module writes it, such as a model's config.json.
inline Json read_json(const std::filesystem::path& path) {
  const InputFile file(path.string());
  file.refuse_lfs_pointer();
  if (file.size() > max_json_bytes) {
    throw_file_error(file.path(), join({"has ", file.size(), " bytes, but the limit for JSON is ", max_json_bytes}));
  }
  Json json = parse_json(quote_non_finite(file.read_text(0, file.size())), file.path());
  convert_numbers(json);
  return json;
}

// A short form of a value, for an error message.
inline std::string describe_json(const Json& value) {
  const double number = value.is_number_float() ? value.get<double>() : 0;
  if (std::isnan(number)) return "NaN";
  if (std::isinf(number)) return number > 0 ? "Infinity" : "-Infinity";
  return printable(value.dump());
}

inline bool is_index(const Json& value) {
  return value.is_number_unsigned() ? value.get<std::uint64_t>() <= INT64_MAX : value.is_number_integer();
}

template <class T>
concept JsonScalar =
    std::same_as<T, bool> || std::same_as<T, Index> || std::same_as<T, double> || std::same_as<T, std::string>;

// Null if `value` is a T, and else the name of T for an error. Json::get would silently truncate 768.5 to 768.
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

}  // namespace typeshard::detail
