// Suggests what a name that was not found may have meant.
#pragma once

#include <algorithm>
#include <numeric>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "typeshard/io/stored_tensor.hpp"

namespace typeshard::detail {

inline std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), std::size_t{0});
  for (const char letter : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j < row.size(); ++j) {
      const std::size_t best = std::min({row[j] + 1, row[j - 1] + 1, diagonal + (letter == b[j - 1] ? 0U : 1U)});
      diagonal = std::exchange(row[j], best);
    }
  }
  return row.back();
}

// At most three, best first.
inline std::vector<std::string> nearest_names(std::string_view wanted, std::span<const std::string> names) {
  constexpr std::size_t compared = 160;
  std::vector<std::pair<std::size_t, std::string_view>> ranked;
  for (const std::string_view name : names) {
    // Checkpoints of one model often differ only by a prefix such as "transformer.".
    const bool prefixed = name.ends_with(wanted) || wanted.ends_with(name);
    ranked.emplace_back(prefixed ? 0 : edit_distance(wanted.substr(0, compared), name.substr(0, compared)), name);
  }
  std::vector<std::string> nearest;
  while (nearest.size() < 3 && !ranked.empty()) {
    const auto best = std::ranges::min_element(ranked);
    nearest.emplace_back(best->second);
    ranked.erase(best);
  }
  return nearest;
}

[[noreturn]] inline void refuse_missing_tensor(const std::string& file, std::string_view name,
                                               std::span<const std::string> names) {
  std::string nearest;
  for (const std::string& other : nearest_names(name, names)) {
    nearest.append(nearest.empty() ? "" : ", ").append(in_quotes(other));
  }
  throw_tensor_error(file, name, "is missing; " + (nearest.empty() ? "there are none" : "the nearest are " + nearest));
}

}  // namespace typeshard::detail
