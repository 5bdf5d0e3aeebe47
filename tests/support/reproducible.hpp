// Reproducible mode for tests, on any transport, and comparisons of bits.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <vector>

#include "support/ranks.hpp"
#include "typeshard/reproducible.hpp"

namespace support {

// As if the launch had the option, which `on_mesh` does not pass on.
inline void make_reproducible(const typeshard::detail::MeshHandle& mesh) {
  typeshard::detail::Rank& rank = device_mesh_of(mesh).rank();
  rank.make_reproducible(typeshard::LaunchOptions{.reproducible = true}.reproducible.make(rank, {}));
}

// 0 and -0 differ, and every NaN is the same.
inline bool same_bits(const std::vector<double>& a, const std::vector<double>& b) {
  return std::ranges::equal(a, b, [](double x, double y) {
    return std::bit_cast<std::uint64_t>(x) == std::bit_cast<std::uint64_t>(y) || (std::isnan(x) && std::isnan(y));
  });
}

}  // namespace support
