// Puts the steps of a tokenizer.json together: added tokens, normal form, words, merges and template.
#include "tokenizer.hpp"

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <map>
#include <optional>
#include <system_error>
#include <unordered_map>

#include "../support/choice.hpp"
#include "../support/is_gguf.hpp"
#include "added_tokens.hpp"
#include "bpe.hpp"
#include "gguf_vocabulary.hpp"
#include "normalizer.hpp"
#include "tokenizer_config.hpp"
#include "unicode.hpp"
#include "words.hpp"

namespace text {

using namespace detail;
using example::choice;
using typeshard::Error;

namespace {

constexpr std::size_t max_added_token_bytes = 1024;
constexpr std::size_t max_gguf_added_bytes = std::size_t{1} << 22;
constexpr std::size_t max_text_bytes = std::size_t{1} << 30;
constexpr std::string_view replacement_character = "\xef\xbf\xbd";

// Any sequence of normal forms equals one of them.
void read_normalizer(const JsonConfig& step, std::optional<NormalForm>& form) {
  const std::string type = choice(step["type"], {"Sequence", "NFC", "NFD", "NFKC", "NFKD"});
  if (type == "Sequence") {
    step["normalizers"].for_each_item([&](const JsonConfig& inner) { read_normalizer(inner, form); });
  } else {
    form = NormalForm{type.ends_with('C'), type.starts_with("NFK") || (form && form->compatible)};
  }
}

}  // namespace

namespace detail {

// The special ids that the post-processor puts before and after the text's.
struct Template {
  std::vector<Index> before;
  std::vector<Index> after;
  bool has_text = false;

  void read(const JsonConfig& step) {
    const std::string type = choice(step["type"], {"Sequence", "ByteLevel", "TemplateProcessing"});
    if (type == "Sequence") step["processors"].for_each_item([&](const JsonConfig& inner) { read(inner); });
    if (type != "TemplateProcessing") return;
    if (has_text) step["type"].refuse("only one template is supported");
    step["single"].for_each_item([&](const JsonConfig& piece) {
      if (piece["Sequence"].is_set()) {
        choice(piece["Sequence"]["id"], {"A"});
        if (std::exchange(has_text, true)) piece.refuse("the text can appear only once in a template");
        return;
      }
      const JsonConfig ids = step["special_tokens"][piece["SpecialToken"].get<std::string>("id")]["ids"];
      ids.for_each_item([&](const JsonConfig& id) { (has_text ? after : before).push_back(read_id(id)); });
      if (before.size() + after.size() > 1024) piece.refuse("the limit for a template is 1024 tokens");
    });
    if (!has_text) step["single"].refuse("the text must appear in a template");
  }
};

}  // namespace detail

// `truncation` and `padding`, which training scripts leave in the file, are not read: AutoTokenizer turns both off
// unless a call asks for them.
struct Tokenizer::Tables {
  Bpe bpe;
  PreTokenizer pre_tokenizer;
  std::optional<NormalForm> form;
  // Found before and after normalising.
  AddedTokens raw_tokens;
  AddedTokens normal_tokens;
  Template post_processor;
  std::vector<std::string> bytes;
  std::string note;

  Tables(const JsonConfig& file, const TokenizerConfig& config)
      : bpe(file["model"]), pre_tokenizer(file["pre_tokenizer"], config.add_prefix_space) {
    if (file["normalizer"].is_set()) read_normalizer(file["normalizer"], form);
    if (file["post_processor"].is_set()) post_processor.read(file["post_processor"]);
    if (file["decoder"].is_set()) choice(file["decoder"]["type"], {"ByteLevel"});
    bpe.for_each_token([&](Id id, std::string token) { bytes_at(id) = std::move(token); });
    read_added_tokens(file["added_tokens"], config);
    compare_with_template("add_eos_token", config.add_eos_token, !post_processor.after.empty());
    compare_with_template("add_bos_token", config.add_bos_token, !post_processor.before.empty());
  }

  Tables(const typeshard::Gguf& file, const GgufVocabulary& given)
      : bpe(given.tokens, file.get<std::vector<std::string>>("tokenizer.ggml.merges"), given.pipeline.ignore_merges,
            GgufKey{file, "tokenizer.ggml.merges"}),
        pre_tokenizer(given.pipeline.patterns),
        post_processor{given.before, given.after},
        bytes(given.tokens.size()) {
    if (given.pipeline.nfc) form = NormalForm{.composed = true};
    if (!file.has("tokenizer.ggml.pre")) note = "the file has no tokenizer.ggml.pre, so words may be cut wrongly";
    for (std::size_t id = 0, added = 0; id < bytes.size(); ++id) {
      const std::string& token = given.tokens[id];
      const Index type = given.types[id];
      if (type == GgufVocabulary::unused || token.empty()) continue;
      const bool is_added = type >= GgufVocabulary::unknown && type <= GgufVocabulary::user_defined;
      bytes[id] = is_added ? token : bpe.bytes_of(token);
      if (!is_added) continue;
      added += token.size();
      if (token.size() > max_added_token_bytes || added > max_gguf_added_bytes) {
        file.refuse("tokenizer.ggml.tokens", "passes the limit for special tokens: 1024 bytes each, and 4 MiB in all");
      }
      require_utf8(token, "special token " + std::to_string(id) + " of tokenizer.ggml.tokens");
      raw_tokens.add(token, {static_cast<Id>(id)});
    }
  }

  std::string& bytes_at(Id id) {
    if (id >= std::ssize(bytes)) bytes.resize(to_size(id) + 1);
    return bytes[to_size(id)];
  }

  void compare_with_template(const std::string& key, std::optional<bool> asked, bool adds) {
    if (asked.value_or(adds) == adds) return;
    note = "tokenizer_config.json has " + key + (adds ? " false" : " true") + ", but tokenizer.json adds " +
           (adds ? "that token" : "no such token") + "; as in transformers 5, tokenizer.json decides";
  }

  // The `tokenizers` package numbers these itself, whatever ids the files give them.
  void read_added_tokens(const JsonConfig& list, const TokenizerConfig& config) {
    std::map<std::string, std::pair<Id, TokenEntry>> known;
    auto next = static_cast<Id>(bpe.size());
    // Returns whether it took a new id.
    const auto add = [&](const TokenEntry& token, bool overrides) {
      if (token.content.empty()) return false;
      if (token.content.size() > max_added_token_bytes) {
        token.source.refuse("the limit is " + std::to_string(max_added_token_bytes) + " bytes");
      }
      auto& [id, entry] = known.try_emplace(token.content, bpe.find(token.content), token).first->second;
      if (overrides) entry = token;
      const bool is_new = id == no_id;
      if (is_new) id = next;
      next = std::max(next, id + 1);
      bytes_at(id) = token.content;
      return is_new;
    };
    if (list.is_set()) list.for_each_item([&](const JsonConfig& entry) { add(TokenEntry::read(entry, false), true); });
    for (const auto& [stated, token] : config.added) {
      const bool is_taken = stated < next;
      if (add(token, config.overrides) && is_taken)
        token.source.refuse("tokenizer.json gives this id to another token");
    }
    for (const TokenEntry& token : config.named) add(token, false);
    // Their ids would follow the order of the keys in the file, which JsonConfig does not keep.
    for (int added = 0; const TokenEntry& token : config.model_specific) {
      if (add(token, false) && ++added > 1) token.source.refuse("add it to the added_tokens of tokenizer.json");
    }
    for (const TokenEntry& token : config.extra) add(token, false);

    for (const auto& [content, numbered] : known) {
      const auto& [id, entry] = numbered;
      const AddedToken token{id, entry.single_word, entry.lstrip, entry.rstrip,
                             entry.special && config.split_special_tokens};
      if (entry.normalized) {
        normal_tokens.add(form ? normalize(content, *form) : content, token);
      } else {
        raw_tokens.add(content, token);
      }
    }
  }
};

Tokenizer::Tokenizer(const std::filesystem::path& path) {
  if (example::is_gguf(path)) {
    const typeshard::Gguf file(path);
    tables_ = std::make_shared<const Tables>(file, GgufVocabulary(file));
    return;
  }
  std::error_code ignored;
  const bool is_folder = std::filesystem::is_directory(path, ignored);
  const JsonConfig file(is_folder ? path / "tokenizer.json" : path);
  tables_ = std::make_shared<const Tables>(file, is_folder ? TokenizerConfig(path, file) : TokenizerConfig());
}

std::vector<Index> Tokenizer::encode(std::string_view utf8, bool add_special) const {
  require_utf8(utf8, "the text");
  const Tables& tables = *tables_;
  std::vector<Index> ids;
  if (add_special) ids = tables.post_processor.before;

  // Where in `ids` a word's tokens already stand. Most words of a long text have come before.
  std::unordered_map<std::string, std::pair<std::size_t, std::size_t>> seen;
  const auto on_word = [&](std::string_view word) {
    const std::size_t begin = ids.size();
    if (const auto found = seen.find(std::string(word)); found != seen.end()) {
      for (std::size_t at = found->second.first; at < found->second.second; ++at) ids.push_back(ids[at]);
      return;
    }
    tables.bpe.encode(word, ids);
    if (word.size() < 64 && seen.size() < 100'000) seen.try_emplace(std::string(word), begin, ids.size());
  };
  const auto on_token = [&](Id id) { ids.push_back(id); };
  const auto on_text = [&](std::string_view piece) { tables.pre_tokenizer.for_each_word(piece, on_word); };
  tables.raw_tokens.split(utf8, on_token, [&](std::string_view piece) {
    const std::string normal = tables.form ? normalize(piece, *tables.form) : std::string();
    tables.normal_tokens.split(tables.form ? normal : piece, on_token, on_text);
  });

  if (add_special) ids.insert(ids.end(), tables.post_processor.after.begin(), tables.post_processor.after.end());
  return ids;
}

std::string_view Tokenizer::bytes_of(Index id) const {
  return id >= 0 && id < size() ? tables_->bytes[to_size(id)] : std::string_view();
}

Index Tokenizer::size() const { return std::ssize(tables_->bytes); }

const std::string& Tokenizer::note() const { return tables_->note; }

std::string Decoder::push(Index id) {
  pending_ += tokenizer_.bytes_of(id);
  std::string out;
  std::string_view rest = pending_;
  while (!rest.empty()) {
    const std::size_t whole = first_character(rest).bytes;
    const std::size_t length = whole > 0 ? whole : valid_beginning(rest);
    if (whole == 0 && length == rest.size()) break;
    out += whole > 0 ? rest.substr(0, whole) : replacement_character;
    rest.remove_prefix(std::max<std::size_t>(length, 1));
  }
  pending_.erase(0, pending_.size() - rest.size());
  return out;
}

std::string Decoder::finish() { return std::string(std::exchange(pending_, {}).empty() ? "" : replacement_character); }

std::string read_text(const std::filesystem::path& path) {
  const auto refuse = [&](const std::string& problem) { throw Error("typeshard: " + path.string() + ": " + problem); };
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::fopen(path.c_str(), "rb"), std::fclose);
  if (!file) refuse("cannot be opened: " + std::generic_category().message(errno));
  const std::string too_large = "has more than " + std::to_string(max_text_bytes) + " bytes, the limit for text";
  std::error_code is_pipe;
  if (std::filesystem::file_size(path, is_pipe) > max_text_bytes && !is_pipe) refuse(too_large);

  std::string bytes;
  std::string block(65536, '\0');
  while (const std::size_t got = std::fread(block.data(), 1, block.size(), file.get())) {
    if (bytes.append(block, 0, got).size() > max_text_bytes) refuse(too_large);
  }
  if (std::ferror(file.get()) != 0) refuse("cannot be read: " + std::generic_category().message(errno));
  if (const std::size_t zero = bytes.find('\0'); zero != std::string::npos) {
    refuse("is not UTF-8 text: byte " + std::to_string(zero) +
           " is zero, as in UTF-16 or in a binary file; convert it to UTF-8");
  }
  require_utf8(bytes, path.string() + ":");

  // Drops a byte-order mark and turns CRLF and CR into LF, so that the ids do not depend on the editor.
  std::size_t kept = 0;
  char previous = '\0';
  for (const char byte : std::string_view(bytes).substr(bytes.starts_with("\xef\xbb\xbf") ? 3 : 0)) {
    if (byte != '\n' || previous != '\r') bytes[kept++] = byte == '\r' ? '\n' : byte;
    previous = byte;
  }
  bytes.resize(kept);
  if (bytes.empty()) refuse("is empty");
  return bytes;
}

}  // namespace text
