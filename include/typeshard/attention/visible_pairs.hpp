// Counts the pairs of a query and a key that attention's mask leaves.
#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include "typeshard/attention/arguments.hpp"
#include "typeshard/core/hash.hpp"

namespace typeshard::detail::dry {

class VisiblePairs {
 public:
  // For one sequence and one query head. Where only the device knows the positions, no pair can be left out.
  double count(const AttentionSizes& n) {
    if (n.key_at.listed == nullptr && n.query_at.listed == nullptr) {
      const Index lead = n.query_at.first - n.key_at.first;
      if (lead >= n.keys) return real(n.queries) * real(n.keys);
      return up_to(lead + n.queries, n.keys) - up_to(lead, n.keys);
    }
    if (n.key_at.on_host == nullptr || n.query_at.on_host == nullptr) return real(n.queries) * real(n.keys);

    // Every layer and micro-batch asks about the same few blocks.
    const void* const blocks[] = {n.query_at.on_host, n.key_at.on_host};
    const Digest key =
        mix_bytes(mix_index(mix_index(0, n.queries), n.keys), static_cast<const void*>(blocks), sizeof blocks);
    const auto [known, is_new] = known_.try_emplace(key, 0);
    if (!is_new) return known->second;
    std::vector<Index> keys(n.key_at.on_host, n.key_at.on_host + n.keys);
    std::sort(keys.begin(), keys.end());
    for (Index i = 0; i < n.queries; ++i) {
      known->second += real(std::upper_bound(keys.begin(), keys.end(), n.query_at.on_host[i]) - keys.begin());
    }
    return known->second;
  }

  void forget() { known_.clear(); }

 private:
  static double real(Index count) { return static_cast<double>(count); }

  // What the queries at positions below `end` see of the keys at 0 to `keys` - 1.
  static double up_to(Index end, Index keys) {
    const double side = real(min(max(end, 0), keys));
    return side * (side + 1) / 2 + real(max(end - keys, 0)) * real(keys);
  }

  std::map<Digest, double> known_;
};

}  // namespace typeshard::detail::dry
