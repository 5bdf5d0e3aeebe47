// String collectives over a job's ranks, for code that is compiled once for all devices and meshes.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "typeshard/core/error.hpp"

namespace lm {

struct RankStrings {
  /// The different strings, ordered by the first rank that sent each.
  std::vector<std::string> distinct;
  /// For each rank, the index of its string in `distinct`.
  std::vector<std::size_t> of_rank;
};

/// Every call is collective.
struct Group {
  int rank = 0;
  std::function<RankStrings(const std::string&)> all_gather;

  /// Returns rank 0's `text`.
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
