// Finds where ranks that disagree on a tensor first differed, from each one's list of the operations that led to it.
#pragma once

#include <cstddef>
#include <cstdlib>
#include <cstring>
#include <string>

#include "typeshard/core/fixed_array.hpp"
#include "typeshard/core/hash.hpp"

namespace typeshard::detail {

// Starts each entry of a rank's list, which follows what the rank called, oldest first.
inline constexpr char ancestor_mark[] = "\x1e";

// `holders` members of the collective should list this digest. A digest of 0 stands for what has been forgotten.
TYPESHARD_COLD inline void append_ancestor(std::string& list, Digest digest, Index holders, const CallSite& site) {
  append(list, {ancestor_mark, static_cast<Index>(digest >> 1U), " ", holders, " ", site.operation, " at ",
                site.where.file, ":", site.where.line, " (digest ", static_cast<Index>(digest % 1000000), ")"});
}

class Divergence {
 public:
  // Puts a null character in place of each mark, so that as a C string a rank's text ends before its list.
  TYPESHARD_COLD Divergence(std::string* texts, std::size_t ranks) : counts_(split(texts, ranks) * 2 + 1) {
    for (std::size_t rank = 0; rank < ranks; ++rank) {
      for (Entry entry(texts[rank]); entry.read();) {
        is_cut_short_ = is_cut_short_ || entry.digest == 0;
        Count& count = count_of(entry.digest);
        if (count.last_holder != rank + 1) ++count.holders;
        count.last_holder = rank + 1;
      }
    }
  }

  // Whether the true place may lie before the oldest operation that some rank remembers.
  bool is_cut_short() const { return is_cut_short_; }

  // The oldest operation in a rank's list that not all have who should; null if there is none.
  TYPESHARD_COLD const char* first_in(const std::string& text) {
    const char* found = nullptr;
    // Until the lists meet, an entry may only be one that the others have forgotten.
    bool is_sure = !is_cut_short_;
    for (Entry entry(text); entry.read();) {
      if (entry.digest == 0) continue;
      const bool differs = count_of(entry.digest).holders < entry.holders;
      if (differs && is_sure) return entry.words;
      if (differs && found == nullptr) found = entry.words;
      is_sure = is_sure || !differs;
    }
    return found;
  }

 private:
  struct Count {
    Index digest;
    Index holders;
    std::size_t last_holder;
  };

  struct Entry {
    explicit Entry(const std::string& text) : at(text.c_str()), end(at + text.size()) {}

    TYPESHARD_COLD bool read() {
      at += std::strlen(at);
      if (at == end) return false;
      digest = std::strtoll(++at, &words, 10);
      holders = std::strtoll(words, &words, 10);
      return true;
    }

    const char* at;
    const char* end;
    char* words = nullptr;
    Index digest = 0;
    Index holders = 0;
  };

  // Returns the number of entries.
  static std::size_t split(std::string* texts, std::size_t ranks) {
    std::size_t entries = 0;
    for (std::size_t rank = 0; rank < ranks; ++rank) {
      for (char* at = texts[rank].data(); (at = std::strchr(at, ancestor_mark[0])) != nullptr; ++entries) *at++ = '\0';
    }
    return entries;
  }

  TYPESHARD_COLD Count& count_of(Index digest) {
    std::size_t at = static_cast<std::size_t>(digest) % counts_.size();
    while (counts_[at].last_holder != 0 && counts_[at].digest != digest) at = (at + 1) % counts_.size();
    counts_[at].digest = digest;
    return counts_[at];
  }

  FixedArray<Count> counts_;
  bool is_cut_short_ = false;
};

}  // namespace typeshard::detail
