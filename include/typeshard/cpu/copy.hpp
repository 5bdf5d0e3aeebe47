// Copies of host memory, shared out among a rank's threads where they are large enough.
#pragma once

#include <cstddef>

#include "typeshard/core/loops.hpp"
#include "typeshard/cpu/team.hpp"

namespace typeshard::detail::cpu {

// Moving less takes no longer than handing it to another thread.
inline constexpr Index least_share_bytes = Index{64} << 10;

// In elements of 2, 4 or 8 bytes.
constexpr Index least_share_of(Index size) { return least_share_bytes >> (size / 4 + 1); }

// Cuts the longest loop. Threads get 16 of its steps at a time if it has that many for each, so that a transposition
// keeps its tiles.
TYPESHARD_COLD inline void share_copy(const Copy& copy, Index size, const std::byte* from, std::byte* to) {
  int cut = 0;
  for (int d = 1; d < copy.dims && copy.count[cut] < 16 * Index{team_size()}; ++d) {
    if (copy.count[d] > copy.count[cut]) cut = d;
  }
  const Index steps = ceil_div(least_share_of(size), copy.size() / copy.count[cut]);
  const Index tile = copy.count[cut] < 16 * Index{team_size()} ? 1 : 16;
  in_parallel(copy.count[cut], ceil_div(steps, tile) * tile, [&](Index begin, Index end) {
    Copy part = copy;
    part.count[cut] = end - begin;
    copy_on_host(part, size, from + begin * copy.stride[cut][0] * size, to + begin * copy.stride[cut][1] * size);
  });
}

inline void copy_on_team(const Copy& copy, Index size, const std::byte* from, std::byte* to) {
  if (current_team != nullptr && copy.size() * size >= 2 * least_share_bytes) return share_copy(copy, size, from, to);
  copy_on_host(copy, size, from, to);
}

inline void copy_on_team(const std::byte* from, std::byte* to, Index bytes) {
  in_parallel(bytes, least_share_bytes,
              [=](Index begin, Index end) { __builtin_memcpy(to + begin, from + begin, to_size(end - begin)); });
}

}  // namespace typeshard::detail::cpu
