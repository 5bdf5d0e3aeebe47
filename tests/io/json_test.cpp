// JSON files are read in the forms that people's tools write, and refused with the file and the line.
#include "typeshard/io/json.hpp"

#include <cmath>
#include <string>

#include "fixtures.hpp"

namespace {

using namespace io_fixtures;
using typeshard::Index;
using typeshard::detail::Json;
using typeshard::detail::json_field;
using typeshard::detail::read_json;

Json parsed(const std::string& text) { return read_json(ScratchFolder().write("config.json", text)); }

void check_refused(const std::string& text, std::string_view line, std::string_view cause) {
  check_error([&] { parsed(text); }, {"config.json", line, cause});
}

std::string utf16(std::u16string_view text, bool big_endian) {
  std::string bytes;
  for (const unsigned unit : text) {
    bytes += static_cast<char>(big_endian ? unit >> 8U : unit);
    bytes += static_cast<char>(big_endian ? unit : unit >> 8U);
  }
  return bytes;
}

TEST_CASE("JSON is read from UTF-8 and UTF-16, with or without a byte-order mark") {
  const std::string expected = "a\xc3\xa9\xe2\x82\xac\xf0\x9f\x98\x80";
  const std::u16string wide = u"{\r\n\"k\": \"a\u00e9\u20ac\U0001F600\"\r\n}\r\n";
  const std::string narrow = "{\r\n\"k\": \"" + expected + "\"\r\n}\r\n";
  for (const std::string& bytes : {narrow, "\xef\xbb\xbf" + narrow, utf16(wide, false), utf16(wide, true),
                                   utf16(u"\ufeff" + wide, false), utf16(u"\ufeff" + wide, true)}) {
    CHECK(json_field<std::string>(parsed(bytes), "k", "") == expected);
  }
  check_refused(utf16(wide, false) + ' ', "", "neither UTF-8 nor UTF-16");
  check_refused(utf16(u"[\n\"" + std::u16string(1, 0xd800) + u"\"]", false), "line 2", "UTF-8");
}

TEST_CASE("a JSON field is an integer only if it is a whole number") {
  const Json config = parsed(R"({"a": 768.0, "b": 7.68e2, "c": -3, "half": 768.5, "text": "768", "none": null,
                                 "huge": 9223372036854775808, "flag": true})");
  CHECK(json_field<Index>(config, "a", "") == 768);
  CHECK(json_field<Index>(config, "b", "", 1) == 768);
  CHECK(json_field<double>(config, "c", "") == -3.0);
  CHECK(json_field<bool>(config, "flag", ""));
  CHECK(json_field<Index>(config, "none", "", 5) == 5);
  CHECK(json_field<Index>(config, "absent", "", 6) == 6);
  for (const char* key : {"half", "text", "none", "huge", "flag", "absent"}) {
    check_error([&] { json_field<Index>(config, key, "config.json"); }, {"config.json", "an integer", key});
  }
  check_error([&] { json_field<Index>(parsed("[1]"), "a", "config.json"); }, {"missing"});
}

TEST_CASE("Python's NaN and Infinity are numbers outside strings and text inside them") {
  const Json list = parsed(R"([null, NaN, "\\", "a\" NaN null", -Infinity, null, Infinity])");
  CHECK(list[0].is_null());
  CHECK(std::isnan(list[1].get<double>()));
  CHECK(list[3].get<std::string>() == "a\" NaN null");
  CHECK(list[4].get<double>() == -HUGE_VAL);
  CHECK(list[5].is_null());
  CHECK(list[6].get<double>() == HUGE_VAL);
}

TEST_CASE("broken JSON is refused with its line") {
  check_refused("", "line 1", "unexpected end of input");
  check_refused("{\r\n\"a\": NaN,\r\n\"b\": ,\r\n}", "line 3", "unexpected ','");
  check_refused("{\n\"a\": 1,\n\"a\": 2\n}", "line 3", "'a' appears twice");
  check_refused("{\n\"a\": 1e999\n}", "line 2", "overflow");
  check_refused("{}\n{}", "line 2", "expected end of input");
  check_refused(std::string("{}\n\0{}", 6), "line 2", "zero byte");
  check_refused("[\"" + std::string(100'000, 'x'), "line 1", "missing closing quote");
  check_refused("version 1\noid sha256:00\nsize 5\n", "", "Git LFS");
}

TEST_CASE("JSON is refused past the limits on depth and size") {
  CHECK(parsed(std::string(64, '[') + std::string(64, ']')).is_array());
  check_refused(std::string(65, '[') + std::string(65, ']'), "line 1", "more than 64 deep");
  check_refused(std::string(100'000, '['), "line 1", "more than 64 deep");

  const ScratchFolder folder;
  const std::string file = folder.write("big.json", "{}");
  std::filesystem::resize_file(file, 100'000'001);
  check_error([&] { read_json(file); }, {"big.json", "limit"});
}

}  // namespace
