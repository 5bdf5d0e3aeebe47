// The results of a dry run for one rank.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "typeshard/core/index.hpp"

namespace typeshard {

/// The bytes of tensor memory in use at the moment when their total was greatest.
struct PeakMemory {
  /// Whatever was put in a `Parameters` list; under `fully_shard`, the shards.
  Index parameters = 0;
  /// Unsharded units of `fully_shard`, and their communication buffers.
  Index gathered_parameters = 0;
  /// The gradients of leaf tensors, finished or in flight.
  Index gradients = 0;
  /// Moments and master weights.
  Index optimizer_state = 0;
  /// All other tensors, and their gradients.
  Index activations = 0;
  /// The workspace memory of kernels and transfers.
  Index workspace = 0;

  Index total() const {
    return parameters + gathered_parameters + gradients + optimizer_state + activations + workspace;
  }
};

/// The collectives over one axis, or over several at once. They are counted as in `mesh.traffic()`.
struct AxisTraffic {
  /// "tp", or "dp x cp".
  std::string axes;
  Index collectives = 0;
  Index bytes_received = 0;
  /// Estimates: the total time, and the part that is not overlapped with compute.
  double seconds = 0;
  double exposed_seconds = 0;
};

/// One pass of a `Pipeline`. Its seconds are what `PipelineSchedule::estimate` asks for.
struct PassCost {
  Index stage = 0;
  Index micro_batch = 0;
  bool is_backward = false;
  double seconds = 0;
  /// How far memory rose above where it started.
  Index peak_bytes = 0;
  /// The activations that it left behind; negative if it freed some.
  Index kept_bytes = 0;
  /// As in `PipelinePass`.
  bool is_weight_gradient = false;
};

/// What one rank of a dry run has cost.
struct DryReport {
  PeakMemory peak;
  /// Of matrix products and attention, where pairs under the causal mask do not count.
  double flops = 0;
  /// In the order of first use.
  std::vector<AxisTraffic> traffic;
  /// Estimates, for a rank whose peers never keep it waiting: the total time, and the part that kernels take.
  double seconds = 0;
  double compute_seconds = 0;
  /// In the order run.
  std::vector<PassCost> passes;

  /// Zeros if nothing went over exactly those axes.
  AxisTraffic over(std::string_view axes) const {
    for (const AxisTraffic& entry : traffic) {
      if (entry.axes == axes) return entry;
    }
    return AxisTraffic{std::string(axes)};
  }
};

}  // namespace typeshard
