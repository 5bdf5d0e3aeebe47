// Merges the bytes of a word into tokens: the `model` of a tokenizer.json.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory_resource>
#include <queue>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "../support/choice.hpp"
#include "unicode.hpp"

namespace text::detail {

using typeshard::JsonConfig;
using Id = std::int32_t;

inline constexpr Id no_id = -1;
inline constexpr Index max_ids = 1 << 22;

inline Id read_id(const JsonConfig& value) {
  const auto id = value.as<Index>();
  if (id < 0 || id >= max_ids) value.refuse("ids run from 0 to " + std::to_string(max_ids - 1));
  return static_cast<Id>(id);
}

// The vocabulary spells each byte as a visible character: itself if it is one, and else the next from U+0100 on.
class ByteAlphabet {
 public:
  ByteAlphabet() {
    bytes_.fill(-1);
    for (std::size_t byte = 0, spare = 256; byte < 256; ++byte) {
      const bool visible = (byte > 32 && byte < 127) || (byte > 160 && byte != 173);
      const std::size_t code = visible ? byte : spare++;
      bytes_[code] = static_cast<int>(byte);
      append_character(letters_[byte], static_cast<std::int32_t>(code));
    }
  }

  std::string spell(std::string_view bytes) const {
    std::string spelled;
    for (const char byte : bytes) spelled += letters_[static_cast<unsigned char>(byte)];
    return spelled;
  }

  // A token with other characters stands for itself.
  std::string bytes_of(std::string_view token) const {
    std::string bytes;
    for (std::string_view rest = token; !rest.empty();) {
      const Character next = first_character(rest);
      if (to_size(next.code) >= bytes_.size() || bytes_[to_size(next.code)] < 0) return std::string(token);
      bytes += static_cast<char>(bytes_[to_size(next.code)]);
      rest.remove_prefix(next.bytes);
    }
    return bytes;
  }

 private:
  std::array<std::string, 256> letters_;
  std::array<int, 256 + 68> bytes_{};
};

// A place in a file, which its errors name.
template <class T>
concept Origin = requires(const T& origin) { origin.refuse(std::string()); };

class Bpe {
 public:
  explicit Bpe(const JsonConfig& model) {
    if (model["type"].is_set()) example::choice(model["type"], {"BPE"});
    if (model.get("dropout", 0.0) != 0) model["dropout"].refuse("dropping merges at random is not supported");
    for (const char* key : {"continuing_subword_prefix", "end_of_word_suffix"}) {
      if (!model.get<std::string>(key, "").empty()) model[key].refuse("only an empty one is supported");
    }
    ignore_merges_ = model.get("ignore_merges", false);
    fuse_unknown_ = model.get("fuse_unk", false);
    model["vocab"].for_each_key(
        [&](const std::string& token, const JsonConfig& id) { ids_.emplace(token, read_id(id)); });
    find_bytes();
    if (std::ranges::count(byte_ids_, no_id) > 0) {
      if (model.get("byte_fallback", false)) model["byte_fallback"].refuse("only byte-level BPE is supported");
      if (const JsonConfig token = model["unk_token"]; token.is_set())
        unknown_ = require(token.as<std::string>(), token);
    }
    merges_.reserve(ids_.size());
    model["merges"].for_each_item([&](const JsonConfig& merge) { read_merge(merge); });
  }

  // A token's id is its position. `origin` refuses a bad merge.
  Bpe(const std::vector<std::string>& tokens, const std::vector<std::string>& merges, bool ignore_merges,
      const Origin auto& origin)
      : ignore_merges_(ignore_merges) {
    ids_.reserve(tokens.size());
    for (Id id = 0; const std::string& token : tokens) ids_.emplace(token, id++);
    find_bytes();
    merges_.reserve(merges.size());
    for (const std::string& line : merges) add_merge(line, origin);
  }

  Index size() const { return std::ssize(ids_); }

  // `token` is spelled as in the file.
  Id find(const std::string& token) const {
    const auto found = ids_.find(token);
    return found == ids_.end() ? no_id : found->second;
  }

  std::string bytes_of(std::string_view token) const { return alphabet_.bytes_of(token); }

  // Calls `visit(id, bytes)`.
  template <class F>
  void for_each_token(F&& visit) const {
    for (const auto& [token, id] : ids_) visit(id, bytes_of(token));
  }

  // Merges the pair of the lowest rank first, and the leftmost of equals, in O(n log n).
  void encode(std::string_view word, std::vector<Index>& ids) const {
    if (const Id whole = ignore_merges_ ? find(alphabet_.spell(word)) : no_id; whole != no_id) {
      return ids.push_back(whole);
    }
    std::vector<Symbol> symbols = symbols_of(word);
    const std::size_t count = symbols.size();
    const auto merge_at = [&](std::size_t left) -> const Merge* {
      if (left >= count || symbols[left].id == no_id || symbols[left].next == count) return nullptr;
      const auto found = merges_.find(pair_of(symbols[left].id, symbols[symbols[left].next].id));
      return found == merges_.end() ? nullptr : &found->second;
    };
    std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> queue;
    const auto offer = [&](std::size_t left) {
      if (const Merge* merge = merge_at(left)) queue.push({merge->rank, left, merge->id});
    };
    for (std::size_t left = 0; left < count; ++left) offer(left);
    while (!queue.empty()) {
      const Candidate best = queue.top();
      queue.pop();
      const Merge* still = merge_at(best.left);
      if (still == nullptr || still->id != best.id) continue;
      Symbol& left = symbols[best.left];
      symbols[left.next].id = no_id;
      left = {best.id, left.previous, symbols[left.next].next};
      if (left.next < count) symbols[left.next].previous = best.left;
      offer(left.previous);
      offer(best.left);
    }
    for (std::size_t at = 0; at < count; at = symbols[at].next) ids.push_back(symbols[at].id);
  }

 private:
  struct Merge {
    Id rank;
    Id id;
  };
  // A node of a doubly linked list. The first one's `previous` is SIZE_MAX, and the last one's `next` is the count.
  struct Symbol {
    Id id;
    std::size_t previous;
    std::size_t next;
  };
  struct Candidate {
    Id rank;
    std::size_t left;
    Id id;

    bool operator>(const Candidate& other) const { return rank != other.rank ? rank > other.rank : left > other.left; }
  };

  static Index pair_of(Id left, Id right) { return left * max_ids + right; }

  void find_bytes() {
    for (std::size_t byte = 0; byte < 256; ++byte) {
      byte_ids_[byte] = find(alphabet_.spell(std::string(1, static_cast<char>(byte))));
    }
  }

  Id require(const std::string& token, const Origin auto& origin) const {
    const Id id = find(token);
    if (id == no_id) origin.refuse("the vocabulary lacks " + typeshard::detail::in_quotes(token));
    return id;
  }

  void add_merge(const std::string& left, const std::string& right, const Origin auto& origin) {
    const Index pair = pair_of(require(left, origin), require(right, origin));
    merges_[pair] = {next_rank_++, require(left + right, origin)};
  }

  void add_merge(const std::string& line, const Origin auto& origin) {
    if (line.starts_with("#version")) return;
    if (std::ranges::count(line, ' ') != 1) origin.refuse("a merge joins two tokens");
    add_merge(line.substr(0, line.find(' ')), line.substr(line.find(' ') + 1), origin);
  }

  void read_merge(const JsonConfig& merge) {
    if (!merge.is_list()) return add_merge(merge.as<std::string>(), merge);
    std::string parts[2];
    Index count = 0;
    merge.for_each_item([&](const JsonConfig& part) { parts[count++ % 2] = part.as<std::string>(); });
    if (count != 2) merge.refuse("a merge joins two tokens");
    add_merge(parts[0], parts[1], merge);
  }

  // A byte that the vocabulary lacks becomes the unknown token, or nothing if there is none.
  std::vector<Symbol> symbols_of(std::string_view word) const {
    std::vector<Symbol> symbols;
    symbols.reserve(word.size());
    bool was_unknown = false;
    for (const char byte : word) {
      const Id id = byte_ids_[static_cast<unsigned char>(byte)];
      if (id != no_id || (unknown_ != no_id && !(was_unknown && fuse_unknown_))) {
        symbols.push_back({id != no_id ? id : unknown_, symbols.size() - 1, symbols.size() + 1});
      }
      was_unknown = id == no_id;
    }
    return symbols;
  }

  ByteAlphabet alphabet_;
  // Nodes from malloc would lie among those of the parsed JSON, and keep its pages resident once it is freed.
  std::pmr::monotonic_buffer_resource arena_;
  std::pmr::unordered_map<std::string, Id> ids_{&arena_};
  std::array<Id, 256> byte_ids_{};
  std::pmr::unordered_map<Index, Merge> merges_{&arena_};
  Id next_rank_ = 0;
  Id unknown_ = no_id;
  bool fuse_unknown_ = false;
  bool ignore_merges_ = false;
};

}  // namespace text::detail
