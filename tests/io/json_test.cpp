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

TEST_CASE("JSON is read from UTF-8, with or without a byte-order mark") {
  const std::string expected = "a\xc3\xa9\xe2\x82\xac\xf0\x9f\x98\x80";
  const std::string text = "{\r\n\"k\": \"" + expected + "\"\r\n}\r\n";
  for (const std::string& bytes : {text, "\xef\xbb\xbf" + text}) {
    CHECK(json_field<std::string>(parsed(bytes), "k", "") == expected);
  }
}

TEST_CASE("JSON in another encoding is refused with the fix") {
  using namespace std::string_literals;
  for (const std::string& utf16 : {"{\0}\0"s, "\0{\0}"s, "\xff\xfe{\0}\0"s, "\xfe\xff\0{\0}"s}) {
    check_refused(utf16, "UTF-16", "must be saved as UTF-8");
  }
  check_refused("{\n\"k\": \"caf\xe9\"}", "line 2", "must be saved as UTF-8");
}

TEST_CASE("a JSON field is an integer only if it is a whole number") {
  const Json config = parsed(R"({"a": 768.0, "b": 7.68e2, "c": -3, "half": 768.5, "text": "768", "none": null,
                                 "huge": 9223372036854775808, "flag": true})");
  CHECK(json_field<Index>(config, "a", "") == 768);
  CHECK(json_field<Index>(config, "b", "") == 768);
  CHECK(json_field<double>(config, "c", "") == -3.0);
  CHECK(json_field<bool>(config, "flag", ""));
  for (const char* key : {"half", "text", "none", "huge", "flag", "absent"}) {
    check_error([&] { json_field<Index>(config, key, "config.json"); }, {"config.json", "an integer", key});
  }
  check_error([&] { json_field<Index>(parsed("[1]"), "a", "config.json"); }, {"missing"});
}

TEST_CASE("Python's NaN and Infinity are numbers outside strings and text inside them") {
  const Json list = parsed(R"([null, NaN, "\\", "a\" NaN null", -Infinity, null, Infinity, "NaN", "\u0000"])");
  CHECK(list[0].is_null());
  CHECK(std::isnan(list[1].get<double>()));
  CHECK(list[3].get<std::string>() == "a\" NaN null");
  CHECK(list[4].get<double>() == -HUGE_VAL);
  CHECK(list[5].is_null());
  CHECK(list[6].get<double>() == HUGE_VAL);
  CHECK((list[7].is_string() && list[8].is_string()));
}

TEST_CASE("broken JSON is refused with its line") {
  check_refused("", "line 1", "unexpected end of input");
  check_refused("{\r\n\"a\": NaN,\r\n\"b\": ,\r\n}", "line 3", "unexpected ','");
  check_refused("{\n\"a\": 1,\n\"a\": 2\n}", "line 3", "'a' appears twice");
  check_refused(R"([{"a": {"a": 1, "b": [{}]}, "b": {}, "a": 2}])", "line 1", "'a' appears twice");
  check_refused("{\n\"a\": 1e999\n}", "line 2", "overflow");
  check_refused("{}\n{}", "line 2", "expected end of input");
  check_refused(std::string("{}\n\0{}", 6), "", "zero byte");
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

TEST_CASE("many objects side by side are parsed in linear time") {
  std::string text = "[";
  for (int i = 0; i < 100'000; ++i) text += "{},";
  CHECK(parsed(text + "{}]").size() == 100'001);
}

}  // namespace
