// Parses JSON text within fixed limits, refusing the duplicate keys that nlohmann-json would overwrite.
#pragma once

#if !__has_include(<nlohmann/json.hpp>)
#error "typeshard: files need nlohmann-json; install it, and depend on typeshard-safetensors or typeshard::safetensors"
#include <nlohmann-json>  // Stops g++, which is silent about a file that __has_include has missed.
#endif

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <limits>
#include <nlohmann/json.hpp>
#include <sstream>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "typeshard/core/index.hpp"
#include "typeshard/io/file.hpp"

namespace typeshard::detail {

using Json = nlohmann::json;

inline constexpr Index max_json_bytes = 100'000'000;
inline constexpr Index max_json_values = 4'000'000;
inline constexpr std::size_t max_json_depth = 64;

// `python` also takes NaN and Infinity, and holds a whole number such as 768.0 as an integer.
enum class JsonDialect { strict, python };

class JsonParser {
 public:
  // `origin` names the text in errors.
  static Json parse(std::string text, const std::string& origin, JsonDialect dialect) {
    JsonParser parser(origin, dialect);
    if (dialect == JsonDialect::python) text = parser.hide_non_finite(text);
    const std::size_t zero = text.find('\0');
    parser.stream_.str(std::move(text));
    // The library would take a zero byte for the end of the text.
    if (zero != std::string::npos) parser.fail_at(zero, "expected JSON text, but found a zero byte");
    Json::sax_parse(parser.stream_, &parser);
    return std::move(parser.open_.front()->front());
  }

  // The events of nlohmann-json's SAX interface.
  bool null() { return add(next_null_ < nulls_.size() ? nulls_[next_null_++] : Json()); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(Json::number_integer_t value) { return add(value); }
  bool number_unsigned(Json::number_unsigned_t value) { return add(value); }
  bool number_float(double value, const std::string& /*text*/) {
    const bool whole = dialect_ == JsonDialect::python && std::abs(value) < 0x1p53 && std::trunc(value) == value;
    return whole ? add(static_cast<Index>(value)) : add(value);
  }
  bool string(std::string& value) { return add(std::move(value)); }
  bool binary(Json::binary_t& /*value*/) { fail("expected JSON text"); }
  bool start_object(std::size_t /*size*/) { return add(Json::object()); }
  bool start_array(std::size_t /*size*/) { return add(Json::array()); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }
  bool key(std::string& name) {
    const auto [entry, is_new] = open_.back()->get_ref<Json::object_t&>().try_emplace(name);
    if (!is_new) fail("the key " + in_quotes(name) + " appears twice");
    keyed_ = &entry->second;
    return true;
  }
  bool parse_error(std::size_t /*position*/, const std::string& /*token*/, const Json::exception& error) {
    // The library's text opens with its own error number and position.
    const std::string_view what = error.what();
    const std::size_t colon = what.find(": ");
    fail(printable(what.substr((colon == std::string_view::npos ? what.find("] ") : colon) + 2)));
  }

 private:
  JsonParser(std::string origin, JsonDialect dialect) : origin_(std::move(origin)), dialect_(dialect) {}

  // The library has no tokens for these numbers, so each is spelled `null`, and nulls_ says what each null stands for.
  std::string hide_non_finite(std::string_view text) {
    using Limits = std::numeric_limits<double>;
    const std::pair<std::string_view, Json> words[] = {{"null", nullptr},
                                                       {"NaN", Limits::quiet_NaN()},
                                                       {"Infinity", Limits::infinity()},
                                                       {"-Infinity", -Limits::infinity()}};
    std::string plain;
    bool in_string = false;
    std::size_t copied = 0;
    for (std::size_t at = 0; at < text.size() && std::cmp_less_equal(nulls_.size(), max_json_values); ++at) {
      const char c = text[at];
      if (c == '"') in_string = !in_string;
      if (in_string && c == '\\') ++at;
      if (in_string || (c != 'n' && c != 'N' && c != 'I' && c != '-')) continue;
      for (const auto& [word, value] : words) {
        if (!text.substr(at).starts_with(word)) continue;
        nulls_.push_back(value);
        plain.append(text.substr(copied, at - copied)).append("null");
        copied = at + word.size();
        at = copied - 1;
        break;
      }
    }
    return plain.append(text.substr(copied));
  }

  bool add(Json value) {
    if (++values_ > max_json_values) fail("more than " + std::to_string(max_json_values) + " values, the limit");
    Json& parent = *open_.back();
    Json& slot = parent.is_array() ? parent.emplace_back() : *keyed_;
    slot = std::move(value);
    if (slot.is_structured()) {
      if (open_.size() > max_json_depth)
        fail("nested more than " + std::to_string(max_json_depth) + " deep, the limit");
      open_.push_back(&slot);
    }
    return true;
  }

  bool close() {
    open_.pop_back();
    return true;
  }

  [[noreturn]] void fail(const std::string& problem) const {
    const Index consumed = stream_.rdbuf()->pubseekoff(0, std::ios::cur, std::ios::in);
    fail_at(to_size(max(consumed - 1, 0)), problem);
  }

  [[noreturn]] void fail_at(std::size_t position, const std::string& problem) const {
    const auto line = 1 + std::ranges::count(stream_.str().substr(0, position), '\n');
    throw_file_error(origin_, "line " + std::to_string(line) + ": " + problem);
  }

  std::string origin_;
  JsonDialect dialect_;
  std::istringstream stream_;
  Json document_ = Json::array();
  std::vector<Json*> open_{&document_};
  Json* keyed_ = nullptr;
  Index values_ = 0;
  std::vector<Json> nulls_;
  std::size_t next_null_ = 0;
};

// A short form of a value, for an error message.
inline std::string describe_json(const Json& value) {
  const double number = value.is_number_float() ? value.get<double>() : 0;
  if (std::isnan(number)) return "NaN";
  if (std::isinf(number)) return number > 0 ? "Infinity" : "-Infinity";
  return printable(value.dump());
}

}  // namespace typeshard::detail
