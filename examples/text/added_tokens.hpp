// Finds the tokens that are taken whole from the text, before it is cut into words.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "bpe.hpp"
#include "unicode.hpp"

namespace text::detail {

struct AddedToken {
  Id id = no_id;
  bool single_word = false;
  bool strips_left = false;
  bool strips_right = false;
  // Under `split_special_tokens`: a match hides shorter tokens, but is encoded as ordinary text.
  bool is_split = false;
};

// A trie of the tokens' bytes.
class AddedTokens {
 public:
  void add(std::string_view content, AddedToken token) {
    std::size_t node = 0;
    for (const char byte : content) {
      node = children_.try_emplace(edge(node, byte), nodes_.size()).first->second;
      if (node == nodes_.size()) nodes_.emplace_back();
    }
    nodes_[node] = token;
    starts_[static_cast<unsigned char>(content.front())] = true;
  }

  // Calls `on_token(id)` for the leftmost and longest matches, and `on_text(piece)` for what lies between them.
  template <class OnToken, class OnText>
  void split(std::string_view utf8, OnToken&& on_token, OnText&& on_text) const {
    std::size_t done = 0;
    for (std::size_t at = 0; at < utf8.size();) {
      std::size_t begin = at;
      const AddedToken* token = longest(utf8, at);
      if (token == nullptr || token->is_split) continue;
      if (token->single_word &&
          (is_word(last_character(utf8.substr(0, begin)).code) || is_word(first_character(utf8.substr(at)).code))) {
        continue;
      }
      while (token->strips_left && begin > done) {
        const Character before = last_character(utf8.substr(0, begin));
        if (!is_space(before.code)) break;
        begin -= before.bytes;
      }
      if (done < begin) on_text(utf8.substr(done, begin - done));
      on_token(token->id);
      done = token->strips_right ? skip_spaces(utf8, std::max(at, done)) : at;
    }
    if (done < utf8.size()) on_text(utf8.substr(done));
  }

 private:
  static std::size_t edge(std::size_t node, char byte) { return 256 * node + static_cast<unsigned char>(byte); }

  static std::size_t skip_spaces(std::string_view utf8, std::size_t at) {
    for (Character next; is_space((next = first_character(utf8.substr(at))).code);) at += next.bytes;
    return at;
  }

  // Moves `at` past the longest token that starts there, or else by one byte.
  const AddedToken* longest(std::string_view utf8, std::size_t& at) const {
    std::size_t next = at++;
    if (!starts_[static_cast<unsigned char>(utf8[next])]) return nullptr;
    const AddedToken* token = nullptr;
    for (std::size_t node = 0; next < utf8.size();) {
      const auto child = children_.find(edge(node, utf8[next++]));
      if (child == children_.end()) break;
      node = child->second;
      if (nodes_[node].id == no_id) continue;
      token = &nodes_[node];
      at = next;
    }
    return token;
  }

  std::vector<AddedToken> nodes_ = std::vector<AddedToken>(1);
  std::unordered_map<std::size_t, std::size_t> children_;
  std::array<bool, 256> starts_{};
};

}  // namespace text::detail
