// The ranks of a job, for code that exchanges a few strings and is compiled once for every device and mesh.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "typeshard/core/error.hpp"

namespace lm {

struct RankStrings {
  /// In the order of the first rank that gave each.
  std::vector<std::string> distinct;
  /// For each rank, which of them it gave.
  std::vector<std::size_t> of_rank;
};

/// Every call is collective.
struct Group {
  int rank = 0;
  std::function<RankStrings(const std::string&)> all_gather;

  /// Rank 0's.
  std::string broadcast(const std::string& text) const { return all_gather(rank == 0 ? text : "").distinct[0]; }

  void barrier() const { all_gather(""); }

  /// `what` names the value in the error.
  void require_same(const std::string& what, const std::string& value) const {
    const RankStrings all = all_gather(value);
    if (all.distinct.size() == 1) return;
    std::size_t other = 1;
    while (all.of_rank[other] == 0) ++other;
    throw typeshard::Error("typeshard: the ranks differ in " + what + ": rank 0 has " + all.distinct[0] +
                           ", and rank " + std::to_string(other) + " has " + all.distinct[1]);
  }
};

}  // namespace lm
