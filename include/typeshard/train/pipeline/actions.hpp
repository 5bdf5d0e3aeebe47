// The actions of a pipeline schedule, as plain data: forward passes, backward passes and send/recv exchanges.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "typeshard/core/error.hpp"

namespace typeshard {

/// Stage k is on rank `k % ranks`, so each rank has `virtual_stages` stages.
struct PipelineSize {
  Index ranks = 1;
  Index virtual_stages = 1;
  Index micro_batches = 1;

  Index stages() const { return ranks * virtual_stages; }
  friend bool operator==(const PipelineSize&, const PipelineSize&) = default;
};

/// One micro-batch going through one stage, forward or backward. The default is no pass.
struct PipelinePass {
  Index stage = -1;
  Index micro_batch = 0;
  bool is_backward = false;
  /// With `is_backward`: the pass that computes the weights' gradients, which the other backward pass then leaves out.
  bool is_weight_gradient = false;

  explicit operator bool() const { return stage != -1; }
  friend bool operator==(const PipelinePass&, const PipelinePass&) = default;
};

/// Either a pass to run, or one send/recv exchange with a neighbour, which ends only once both ranks have reached it.
struct PipelineAction {
  PipelinePass run{};
  /// The passes whose results are sent and received. One of the two may be empty.
  PipelinePass sent{};
  PipelinePass received{};

  friend bool operator==(const PipelineAction&, const PipelineAction&) = default;
};

/// `F2.5`, `B2.5` or `W2.5` for stage 2 and micro-batch 5.
inline std::string to_string(const PipelinePass& pass) {
  return detail::join({!pass.is_backward         ? "F"
                       : pass.is_weight_gradient ? "W"
                                                 : "B",
                       pass.stage, ".", pass.micro_batch});
}

/// A pass, or an exchange such as `(>F0.1 <B1.0)`, which sends the result of the first and receives that of the second.
inline std::string to_string(const PipelineAction& action) {
  std::string traffic = action.sent ? ">" + to_string(action.sent) : "";
  if (action.received) detail::append(traffic, {action.sent ? " <" : "<", to_string(action.received)});
  if (!action.run) return "(" + traffic + ")";
  return traffic.empty() ? to_string(action.run) : detail::join({to_string(action.run), "(", traffic, ")"});
}

namespace detail::pipeline {

// Each rank's actions, in execution order.
using Actions = std::vector<std::vector<PipelineAction>>;

inline constexpr Index max_passes = Index{1} << 19;

TYPESHARD_COLD inline void check_size(const PipelineSize& size, const CallSite& site) {
  const auto require_some = [&](const char* name, Index count) {
    if (count < 1) fail(site, {"a pipeline's ", name, " must be 1 or more, but is ", count});
  };
  require_some("ranks", size.ranks);
  require_some("virtual_stages", size.virtual_stages);
  require_some("micro_batches", size.micro_batches);
  if (max_passes / size.ranks / size.virtual_stages < size.micro_batches) {
    fail(site, {"a pipeline's ranks x virtual_stages x micro_batches is at most ", max_passes, "; given ", size.ranks,
                " x ", size.virtual_stages, " x ", size.micro_batches});
  }
}

// The kinds of pass that a schedule has. Each includes those before it.
enum class Passes : std::uint8_t { forward = 1, backward, weight_gradient };

inline Passes kind_of(const PipelinePass& pass) {
  return !pass.is_backward ? Passes::forward : pass.is_weight_gradient ? Passes::weight_gradient : Passes::backward;
}

inline std::size_t pass_count(const PipelineSize& size, Passes kinds = Passes::weight_gradient) {
  return to_size(static_cast<Index>(kinds) * size.stages() * size.micro_batches);
}

// A unique index below `pass_count`.
inline std::size_t pass_index(const PipelineSize& size, const PipelinePass& pass) {
  const Index row = (static_cast<Index>(kind_of(pass)) - 1) * size.stages() + pass.stage;
  return to_size(row * size.micro_batches + pass.micro_batch);
}

inline PipelinePass pass_at(const PipelineSize& size, std::size_t number) {
  const Index row = static_cast<Index>(number) / size.micro_batches;
  return PipelinePass{row % size.stages(), static_cast<Index>(number) % size.micro_batches, row >= size.stages(),
                      row >= 2 * size.stages()};
}

// The same micro-batch's pass `steps` stages further in its direction, or no pass if there is no such stage.
inline PipelinePass along(const PipelineSize& size, PipelinePass pass, Index steps) {
  pass.stage += pass.is_backward ? -steps : steps;
  return pass.stage >= 0 && pass.stage < size.stages() && !pass.is_weight_gradient ? pass : PipelinePass{};
}

inline PipelinePass consumer_of(const PipelineSize& size, const PipelinePass& pass) { return along(size, pass, 1); }
inline PipelinePass producer_for(const PipelineSize& size, const PipelinePass& pass) { return along(size, pass, -1); }
inline Index rank_of(const PipelineSize& size, const PipelinePass& pass) { return pass.stage % size.ranks; }

inline Index peer_in(const PipelineSize& size, const PipelineAction& exchange) {
  return rank_of(size, exchange.sent ? consumer_of(size, exchange.sent) : exchange.received);
}

// Whether b is the other end of exchange a.
inline bool are_paired(const PipelineAction& a, const PipelineAction& b) {
  const auto is_same = [](const PipelinePass& x, const PipelinePass& y) { return x ? x == y : !y; };
  return is_same(a.sent, b.received) && is_same(a.received, b.sent);
}

}  // namespace detail::pipeline
}  // namespace typeshard
