// Looks up a stored tensor by name, and suggests similar names if it is missing.
#pragma once

#include <algorithm>
#include <numeric>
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

// `file` names the tensors' origin in the error, which lists the three nearest names.
inline const StoredTensor& find_tensor(const StoredTensors& tensors, const std::string& file, std::string_view wanted) {
  if (const auto found = tensors.find(wanted); found != tensors.end()) return found->second;
  constexpr std::size_t compared = 160;
  std::vector<std::pair<std::size_t, std::string_view>> ranked;
  for (const auto& named : tensors) {
    const std::string_view name = named.first;
    // Checkpoints of one model often differ only by a prefix such as "transformer.".
    const bool prefixed = name.ends_with(wanted) || wanted.ends_with(name);
    ranked.emplace_back(prefixed ? 0 : edit_distance(wanted.substr(0, compared), name.substr(0, compared)), name);
  }
  std::ranges::sort(ranked);
  std::string nearest;
  for (std::size_t i = 0; i < 3 && i < ranked.size(); ++i)
    append(nearest, {i > 0 ? ", " : "", in_quotes(ranked[i].second)});
  throw_tensor_error(file, wanted,
                     "is missing; " + (nearest.empty() ? "there are none" : "the nearest are " + nearest));
}

}  // namespace typeshard::detail
