// Turns text into token ids and back, with the byte-level BPE of a Hugging Face tokenizer.json or a GGUF file.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "typeshard/core/index.hpp"

namespace text {

using typeshard::Index;

/// Gives the ids that transformers' `AutoTokenizer` does. Copies share their tables, and any number of threads may use
/// one.
class Tokenizer {
 public:
  /// `path` is a GGUF file, a tokenizer.json, or the folder that holds one, whose other tokenizer files then apply too.
  /// A setting that is not supported is refused by name.
  explicit Tokenizer(const std::filesystem::path& path);

  /// With `add_special`, inside the file's template, such as Llama's opening token. `utf8` must be UTF-8.
  std::vector<Index> encode(std::string_view utf8, bool add_special = true) const;

  /// What a token stands for, which may be part of a character. Empty for an id that the file does not have, such as
  /// those with which models pad their vocabulary.
  std::string_view bytes_of(Index id) const;

  /// The largest id, plus one.
  Index size() const;

  /// Says why the ids may not be those that the model was trained on; else empty.
  const std::string& note() const;

 private:
  struct Tables;
  std::shared_ptr<const Tables> tables_;
};

/// Turns ids into UTF-8 as they come. Bytes that can be no character become U+FFFD.
class Decoder {
 public:
  explicit Decoder(Tokenizer tokenizer) : tokenizer_(std::move(tokenizer)) {}

  /// The characters that `id` completes.
  std::string push(Index id);

  /// U+FFFD if the last character was left unfinished, and else nothing.
  std::string finish();

 private:
  Tokenizer tokenizer_;
  std::string pending_;
};

/// A file or pipe of UTF-8, without its byte-order mark, and with each line ending as "\n". Refuses an empty one.
std::string read_text(const std::filesystem::path& path);

}  // namespace text
