// How a router turns its logits into each token's experts and their weights.
#pragma once

#include <cstdint>

#include "typeshard/core/index.hpp"

namespace typeshard {

/// How a router turns its logits into scores.
enum class RouterScores : std::uint8_t { softmax, sigmoid };

/// What a group of experts is ranked by: the sum of its best two biased scores, as in DeepSeek-V3, or its best.
enum class GroupScore : std::uint8_t { best_two, best };

/// How a `TopKRouter` chooses and weighs experts.
struct RouterOptions {
  Index top_k = 1;
  RouterScores scores = RouterScores::softmax;
  /// The experts form this many equal, consecutive groups, and a token chooses within its best `top_groups`.
  Index groups = 1;
  Index top_groups = 1;
  GroupScore group_score = GroupScore::best_two;
  /// Divides a token's weights by their sum.
  bool normalize = false;
  /// Then multiplies them. Nothing else applies it, and a shared expert does not get it.
  double scale = 1;
};

namespace detail {

// What is wrong with the options, or null.
constexpr const char* router_problem(const RouterOptions& o, Index experts) {
  if (o.groups < 1 || experts % o.groups != 0) return "groups divide the number of experts";
  if (o.top_groups < 1 || o.top_groups > o.groups) return "top_groups lies between 1 and its groups";
  if (o.top_k < 1 || o.top_k > experts / o.groups * o.top_groups) {
    return "top_k lies between 1 and the number of experts in its top_groups";
  }
  return __builtin_isfinite(o.scale) ? nullptr : "scale is finite";
}

}  // namespace detail
}  // namespace typeshard
