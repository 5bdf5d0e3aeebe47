// Finds where ranks that disagree on a tensor first differed, from each one's list of the operations that led to it.
#pragma once

#include <cstddef>
#include <cstdlib>
#include <cstring>
#include <string>

#include "typeshard/core/fixed_array.hpp"
#include "typeshard/core/hash.hpp"

namespace typeshard::detail {

// A rank's list follows this character, oldest first. Each line is made by `append_ancestor`.
inline constexpr char ancestors_mark = '\x1e';

// `holders` members of the collective should list this digest. A digest of 0 stands for what has been forgotten.
TYPESHARD_LEAN_COLD inline void append_ancestor(std::string& list, Digest digest, Index holders, const Site& site) {
  append(list, {static_cast<Index>(digest >> 1U), " ", holders, " ", site.operation, " at ", site.where.file, ":",
                site.where.line, "\n"});
}

class Divergence {
 public:
  // Cuts the lists off the ranks' texts.
  TYPESHARD_LEAN_COLD Divergence(std::string* doing, std::size_t ranks) : lists_(ranks) {
    std::size_t length = 0;
    for (std::size_t rank = 0; rank < ranks; ++rank) {
      const std::size_t mark = doing[rank].find(ancestors_mark);
      if (mark == std::string::npos) continue;
      lists_[rank].assign(doing[rank], mark + 1);
      doing[rank].resize(mark);
      length += lists_[rank].size();
    }
    // No line is shorter than 8 characters, so the table never fills.
    counts_.grow_to(length / 8 + 1);
    for (std::size_t rank = 0; rank < ranks; ++rank) {
      for (Line line(lists_[rank]); line.read();) {
        is_cut_short_ = is_cut_short_ || line.digest == 0;
        Count& count = count_of(line.digest);
        if (count.last_holder != rank + 1) ++count.holders;
        count.last_holder = rank + 1;
      }
    }
  }

  // Whether the true place may lie before the oldest operation that some rank remembers.
  bool is_cut_short() const { return is_cut_short_; }

  // The rank's oldest operation that not all have who should; empty if there is none.
  TYPESHARD_LEAN_COLD std::string first_of(std::size_t rank) {
    std::string found;
    bool has_met = false;
    for (Line line(lists_[rank]); line.read();) {
      if (line.digest == 0) continue;
      const bool differs = count_of(line.digest).holders < line.holders;
      // Until the lists meet, a line may only be one that the others have forgotten.
      const bool is_sure = has_met || !is_cut_short_;
      has_met = has_met || !differs;
      if (!differs || (!is_sure && !found.empty())) continue;
      found.assign("first differed in").append(line.text, static_cast<std::size_t>(line.next - 1 - line.text));
      append(found, {" (digest ", line.digest % 1000000, ")"});
      if (is_sure) break;
    }
    return found;
  }

 private:
  struct Count {
    Index digest = 0;
    Index holders = 0;
    std::size_t last_holder = 0;
  };

  struct Line {
    explicit Line(const std::string& list) : next(list.c_str()) {}

    bool read() {
      if (*next == '\0') return false;
      digest = std::strtoll(next, &text, 10);
      holders = std::strtoll(text, &text, 10);
      next = text + std::strcspn(text, "\n");
      next += *next == '\n' ? 1 : 0;
      return true;
    }

    const char* next;
    char* text = nullptr;
    Index digest = 0;
    Index holders = 0;
  };

  Count& count_of(Index digest) {
    std::size_t at = static_cast<std::size_t>(digest) % counts_.size();
    while (counts_[at].last_holder != 0 && counts_[at].digest != digest) at = (at + 1) % counts_.size();
    counts_[at].digest = digest;
    return counts_[at];
  }

  FixedArray<std::string> lists_;
  FixedArray<Count> counts_;
  bool is_cut_short_ = false;
};

}  // namespace typeshard::detail
