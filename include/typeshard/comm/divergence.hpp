// Finds the first operation at which ranks diverged, from each rank's list of the ancestors of a tensor.
#pragma once

#include <cstddef>
#include <cstdlib>
#include <cstring>
#include <string>

#include "typeshard/core/fixed_array.hpp"
#include "typeshard/core/hash.hpp"

namespace typeshard::detail {

// A rank's text describes its call and then lists the ancestors, oldest first. This character starts each entry.
inline constexpr char ancestor_mark[] = "\x1e";

// `holders` members of the collective should list this digest. A digest of 0 stands for entries dropped from the log.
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
        is_truncated_ = is_truncated_ || entry.digest == 0;
        Count& count = count_of(entry.digest);
        if (count.last_holder != rank + 1) ++count.holders;
        count.last_holder = rank + 1;
      }
    }
  }

  // Whether the divergence may predate the oldest operation in some rank's log.
  bool is_truncated() const { return is_truncated_; }

  // The oldest operation in a rank's list that fewer ranks list than should; null if there is none.
  TYPESHARD_COLD const char* first_in(const std::string& text) {
    const char* found = nullptr;
    // Before the first common entry, a missing one may only have been dropped from the other ranks' logs.
    bool is_sure = !is_truncated_;
    for (Entry entry(text); entry.read();) {
      if (entry.digest == 0) continue;
      const bool differs = count_of(entry.digest).holders < entry.holders;
      if (differs && is_sure) return entry.description;
      if (differs && found == nullptr) found = entry.description;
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
      digest = std::strtoll(++at, &description, 10);
      holders = std::strtoll(description, &description, 10);
      return true;
    }

    const char* at;
    const char* end;
    char* description = nullptr;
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
  bool is_truncated_ = false;
};

}  // namespace typeshard::detail
