// Cuts text into the words that BPE merges within: the `pre_tokenizer` of a tokenizer.json.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "../support/choice.hpp"
#include "pattern.hpp"
#include "typeshard/io/config.hpp"

namespace text::detail {

using typeshard::JsonConfig;

inline constexpr const char* gpt2_pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// What becomes of a pattern's matches.
enum class Behavior { isolated, removed, merged_with_previous, merged_with_next, contiguous };

struct Split {
  Pattern pattern;
  Behavior behavior = Behavior::isolated;
  bool invert = false;

  // Appends the pieces of `utf8` that are not empty.
  void cut(std::string_view utf8, std::vector<std::string_view>& pieces) const {
    std::size_t begin = 0;
    std::size_t end = 0;
    bool was_match = false;
    const auto close = [&] {
      if (begin < end && !(was_match && behavior == Behavior::removed))
        pieces.push_back(utf8.substr(begin, end - begin));
      begin = end;
    };
    const auto extend = [&](std::size_t to, bool is_match) {
      if (!joins(was_match, is_match)) close();
      end = to;
      was_match = is_match;
    };
    pattern.for_each_match(utf8, [&](std::size_t first, std::size_t last) {
      if (end < first) extend(first, invert);
      extend(last, !invert);
    });
    if (end < utf8.size()) extend(utf8.size(), invert);
    close();
  }

  bool joins(bool left_matches, bool right_matches) const {
    if (behavior == Behavior::merged_with_previous) return !left_matches && right_matches;
    if (behavior == Behavior::merged_with_next) return left_matches && !right_matches;
    return behavior == Behavior::contiguous && left_matches == right_matches;
  }
};

class PreTokenizer {
 public:
  PreTokenizer(const JsonConfig& config, std::optional<bool> add_prefix_space) {
    if (config.is_set()) read(config);
    if (!is_complete_) config.refuse("only byte-level BPE is supported, whose last pre-tokenizer is ByteLevel");
    add_prefix_space_ = add_prefix_space.value_or(add_prefix_space_);
  }

  // Isolates the matches of each pattern in turn.
  explicit PreTokenizer(const std::vector<std::string>& patterns) {
    for (const std::string& pattern : patterns) splits_.push_back({Pattern(pattern)});
  }

  // Calls `visit(word)` in order.
  template <class F>
  void for_each_word(std::string_view utf8, F&& visit) const {
    std::vector<std::string_view> pieces{utf8};
    std::vector<std::string_view> words;
    for (const Split& split : splits_) {
      for (const std::string_view piece : pieces) split.cut(piece, words);
      pieces.swap(words);
      words.clear();
    }
    std::string spaced;
    for (std::string_view piece : pieces) {
      if (add_prefix_space_ && !piece.starts_with(' ')) piece = spaced.assign(1, ' ').append(piece);
      words.clear();
      if (last_split_) {
        last_split_->cut(piece, words);
      } else {
        words.push_back(piece);
      }
      for (const std::string_view word : words) visit(word);
    }
  }

 private:
  static constexpr std::size_t max_splits = 64;
  static constexpr std::size_t max_pattern_bytes = 65536;

  static Pattern read_pattern(const JsonConfig& pattern) {
    const bool is_regex = pattern["Regex"].is_set();
    const JsonConfig source = pattern[is_regex ? "Regex" : "String"];
    const auto text = source.as<std::string>();
    if (text.size() > max_pattern_bytes) source.refuse("the limit is " + std::to_string(max_pattern_bytes) + " bytes");
    // No limit of Oniguruma's covers the time to compile nested calls, which is exponential.
    if (is_regex && text.find(R"(\g)") != std::string::npos) source.refuse(R"(calls with \g are not supported)");
    try {
      return Pattern(text, is_regex ? ONIG_SYNTAX_ONIGURUMA : ONIG_SYNTAX_ASIS);
    } catch (const typeshard::Error& error) {
      source.refuse(std::string("it is not a valid pattern: ") + error.what());
    }
  }

  void read(const JsonConfig& step) {
    const std::string type = example::choice(step["type"], {"Sequence", "Split", "Digits", "ByteLevel"});
    if (type == "Sequence") return step["pretokenizers"].for_each_item([&](const JsonConfig& inner) { read(inner); });
    if (is_complete_) step["type"].refuse("no pre-tokenizer is supported after ByteLevel");
    if (splits_.size() > max_splits) step["type"].refuse("the limit is " + std::to_string(max_splits) + " splits");
    if (type == "Split") {
      const auto behavior = static_cast<Behavior>(example::choice_index(
          step["behavior"], {"Isolated", "Removed", "MergedWithPrevious", "MergedWithNext", "Contiguous"}));
      splits_.push_back({read_pattern(step["pattern"]), behavior, step.get("invert", false)});
    } else if (type == "Digits") {
      splits_.push_back({Pattern(step.get<bool>("individual_digits") ? R"(\p{N})" : R"(\p{N}+)")});
    } else {
      is_complete_ = true;
      add_prefix_space_ = step.get<bool>("add_prefix_space");
      if (step.get("use_regex", true)) last_split_ = Split{Pattern(gpt2_pattern)};
    }
  }

  std::vector<Split> splits_;
  bool add_prefix_space_ = false;
  std::optional<Split> last_split_;
  bool is_complete_ = false;
};

}  // namespace text::detail
