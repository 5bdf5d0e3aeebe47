// Checks the tokenizer against the ids that the `tokenizers` package gave, and its refusals.
#include "../../examples/text/tokenizer.hpp"

#include <doctest/doctest.h>
#include <oniguruma.h>

#include <fstream>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "../io/fixtures.hpp"
#include "fixtures.hpp"

namespace {

using io_fixtures::check_error;
using io_fixtures::ScratchFolder;
using nlohmann::json;
using text::Index;
using text::Tokenizer;

json fixture(const std::string& name) {
  return json::parse(std::ifstream(text_fixtures::folder() / "tokenizers" / name));
}

Tokenizer patched(const json& patch) {
  json document = fixture("tokenizer.json");
  document.merge_patch(patch);
  const ScratchFolder folder;
  folder.write("tokenizer.json", document.dump());
  return Tokenizer(folder.path());
}

Tokenizer patched(const char* patch) { return patched(json::parse(patch)); }

Tokenizer splitting_on(const std::string& pattern) {
  json patch = json::parse(R"({"pre_tokenizer": {"type": "Sequence", "pretokenizers": [
      {"type": "Split", "behavior": "Isolated"}, {"type": "ByteLevel", "add_prefix_space": false}]}})");
  patch["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = pattern;
  return patched(patch);
}

std::string decode(const Tokenizer& tokenizer, const std::vector<Index>& ids) {
  text::Decoder decoder(tokenizer);
  std::string whole;
  for (const Index id : ids) {
    const std::string piece = decoder.push(id);
    // Dumping checks that each piece is UTF-8 by itself.
    CHECK_NOTHROW(json(piece).dump());
    whole += piece;
  }
  return whole + decoder.finish();
}

}  // namespace

TEST_CASE("each pipeline gives the ids of the tokenizers package") {
  const json expected = fixture("cases.json");
  REQUIRE(expected["cases"].size() >= 28);
  for (const json& one : expected["cases"]) {
    const Tokenizer tokenizer = patched(one["patch"]);
    for (std::size_t i = 0; i < expected["texts"].size(); ++i) {
      // This text has characters of Unicode 15 and 16, which an older Oniguruma does not know.
      if (ONIGURUMA_VERSION_INT < 60910 && expected["texts"][i].get<std::string>().starts_with("new:")) continue;
      INFO(one["name"].dump(), " on ", expected["texts"][i].dump());
      CHECK(json(tokenizer.encode(expected["texts"][i].get<std::string>())).dump() == one["ids"][i].dump());
    }
  }
}

TEST_CASE("the other files of a folder give the ids of AutoTokenizer") {
  const json expected = fixture("folders.json");
  REQUIRE(expected["cases"].size() >= 13);
  for (const json& one : expected["cases"]) {
    const ScratchFolder folder;
    json document = fixture("tokenizer.json");
    document.merge_patch(one["files"]["tokenizer.json"]);
    for (const auto& file : one["files"].items()) {
      folder.write(file.key(), (file.key() == "tokenizer.json" ? document : file.value()).dump());
    }
    INFO(one["name"].dump());
    const Tokenizer tokenizer(folder.path());
    CHECK(json(tokenizer.encode(expected["text"].get<std::string>())).dump() == one["ids"].dump());
    CHECK(tokenizer.note().empty() == (one["name"] != "add_bos_token"));
  }
}

TEST_CASE("what tokenizer_config.json asks for and we cannot do is refused by name") {
  const std::pair<const char*, const char*> cases[] = {
      {R"({"auto_map": {"AutoTokenizer": ["own.Tokenizer", null]}})", "'auto_map.AutoTokenizer'"},
      {R"({"fast_tokenizer_files": ["tokenizer.4.0.json"]})", "'fast_tokenizer_files'"},
      {R"({"added_tokens_decoder": {"0": {"content": "<renamed>"}}})", "gives this id to another token"},
      {R"({"added_tokens_decoder": {"x": {"content": "<a>"}}})", "must be a token id"},
      {R"({"image_token": "<a>", "audio_token": "<b>"})", "'image_token'"},
      {R"({"split_special_tokens": "yes"})", "'split_special_tokens'"}};
  const ScratchFolder folder;
  folder.write("tokenizer.json", fixture("tokenizer.json").dump());
  for (const auto& one : cases) {
    folder.write("tokenizer_config.json", one.first);
    check_error([&] { Tokenizer{folder.path()}; }, {"tokenizer_config.json", one.second});
  }
}

TEST_CASE("a template can be left out") {
  const Tokenizer llama(text_fixtures::folder() / "llama-bf16");
  std::vector<Index> ids = llama.encode("ranks", false);
  ids.insert(ids.begin(), 0);
  CHECK(llama.encode("ranks") == ids);
  CHECK(llama.bytes_of(0) == "<|end|>");
  CHECK(llama.size() == 290);
}

TEST_CASE("decoding never cuts a character, and replaces what cannot be one") {
  const json expected = fixture("cases.json");
  const Tokenizer tokenizer = patched("{}");
  for (const json& entry : expected["texts"]) {
    CHECK(decode(tokenizer, tokenizer.encode(entry.get<std::string>())) == entry.get<std::string>());
  }
  for (const json& noise : expected["decoded"]) {
    CHECK(decode(tokenizer, noise["ids"].get<std::vector<Index>>()) == noise["text"].get<std::string>());
  }
  CHECK(decode(tokenizer, {-1, tokenizer.size()}).empty());
}

TEST_CASE("long words come back whole, and runs of marks up to their limit") {
  const Tokenizer tokenizer = patched(R"({"normalizer": {"type": "NFD"}})");
  const auto repeated = [](const std::string& piece, int times) {
    std::string whole;
    for (int i = 0; i < times; ++i) whole += piece;
    return whole;
  };
  const auto round_trip = [&](const std::string& utf8) {
    std::string bytes;
    for (const Index id : tokenizer.encode(utf8)) bytes += tokenizer.bytes_of(id);
    return bytes;
  };
  CHECK(round_trip(repeated("word", 20'000)) == repeated("word", 20'000));
  const std::string marks = repeated("\u0301\u0323", 512);
  CHECK(round_trip(marks) == repeated("\u0323", 512) + repeated("\u0301", 512));
  check_error([&] { tokenizer.encode("a" + marks + "\u0301"); }, {"over 1024 combining marks"});
}

TEST_CASE("what would change the ids is refused by name") {
  const std::pair<const char*, const char*> cases[] = {
      {R"({"model": {"type": "Unigram"}})", "'model.type' is \"Unigram\"; only BPE is supported"},
      {R"({"model": {"dropout": 0.1}})", "'model.dropout' is 0.1"},
      {R"({"model": {"end_of_word_suffix": "</w>"}})", "'model.end_of_word_suffix'"},
      {R"({"model": {"byte_fallback": true, "vocab": {"a": null}}})", "'model.byte_fallback'"},
      {R"({"model": {"vocab": {"a": -1}}})", "'model.vocab.a' is -1"},
      {R"({"model": {"vocab": {"a": 1e12}}})", "ids run from 0 to"},
      {R"({"model": {"merges": ["a b c"]}})", "'model.merges[0]' is \"a b c\"; a merge joins two"},
      {R"({"model": {"merges": [["Z", "Q"]]}})", "the vocabulary lacks 'ZQ'"},
      {R"({"model": null})", "'model.vocab', but it is missing"},
      {R"({"normalizer": {"type": "Sequence", "normalizers": [{"type": "NFC"}, {"type": "Lowercase"}]}})",
       "'normalizer.normalizers[1].type' is \"Lowercase\""},
      {R"({"pre_tokenizer": {"type": "Metaspace"}})", "'pre_tokenizer.type' is \"Metaspace\""},
      {R"({"pre_tokenizer": null})", "'pre_tokenizer' is missing"},
      {R"({"pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "ByteLevel", "add_prefix_space": false},
           {"type": "Digits"}]}})",
       "after ByteLevel"},
      {R"({"post_processor": {"type": "RobertaProcessing"}})", "RobertaProcessing"},
      {R"({"decoder": {"type": "WordPiece"}})", "'decoder.type'"}};
  for (const auto& one : cases) check_error([&] { patched(one.first).encode("QZQ"); }, {"tokenizer.json", one.second});
}

TEST_CASE("a pattern that is invalid, too long or too slow is refused") {
  for (const char* pattern : {"(a", R"(\p{Nothing})"}) {
    check_error([&] { splitting_on(pattern); }, {"pattern.Regex", "not a valid pattern"});
  }
  check_error([] { splitting_on(R"((a)\g<1>)"); }, {"pattern.Regex", "are not supported"});
  check_error([] { splitting_on(std::string(65'537, 'a')); }, {"pattern.Regex", "the limit is 65536 bytes"});
  check_error([] { splitting_on("(?:a|aa|a+)+[bc]").encode(std::string(90, 'a') + "-b"); }, {"cannot split this text"});
  // \K makes this match start before the search does, which must still advance.
  CHECK(!splitting_on(R"((?<=\Ka))").encode("aaa").empty());
}

TEST_CASE("text that is not UTF-8 is refused with its offset") {
  const Tokenizer tokenizer = patched("{}");
  for (const char* bad : {"\xe9 ", "\x80", "\xc0\xaf", "\xed\xa0\x80", "\xf4\x90\x80\x80", "\xf0\x9f\x98"}) {
    check_error([&] { tokenizer.encode(std::string("n\u00e9 ") + bad); }, {"is not UTF-8 at byte 4"});
  }
}

TEST_CASE("a text file reads the same however it was saved") {
  const ScratchFolder folder;
  const auto read = [&](const std::string& bytes) { return text::read_text(folder.write("a.txt", bytes)); };
  for (const char* saved : {"\u00e9\n\nx\n", "\ufeff\u00e9\r\n\r\nx\r\n", "\u00e9\r\rx\r"})
    CHECK(read(saved) == "\u00e9\n\nx\n");
  check_error([&] { read(""); }, {"a.txt: is empty"});
  check_error([&] { read("\ufeff"); }, {"a.txt: is empty"});
  check_error([&] { read("\ufeffn\xe9!"); }, {"a.txt: is not UTF-8 at byte 4", "convert it to UTF-8"});
  check_error([&] { read({"\xff\xfex\0", 4}); }, {"UTF-16", "convert it to UTF-8"});
  check_error([&] { read({"x\0y\0", 4}); }, {"byte 1 is zero"});
  check_error([&] { text::read_text(folder / "none"); }, {"none: cannot be opened"});
  check_error([&] { text::read_text(folder.path()); }, {"cannot be read"});
}
