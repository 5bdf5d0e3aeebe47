// Activation checkpointing: operations that are recomputed in the backward pass, and the check that they were the same
// both times.
#pragma once

#include <utility>

#include "typeshard/autograd/node.hpp"

namespace typeshard::detail::autograd {

[[noreturn]] TYPESHARD_COLD inline void fail_as_written(const GradNode& node) {
  fail_on(node.mesh.rank().index(), node.site,
          "typeshard: a tensor that backward needs was written after the forward pass made or read it; write to a "
          "clone, or after backward");
}

class CheckpointRegion : public Erased {
 public:
  // Around each run.
  void begin(const Rank& rank) { runs_[is_recomputing_ ? 1 : 0].start = rank.arrays_made(); }
  void end(const Rank& rank) { runs_[is_recomputing_ ? 1 : 0].end = rank.arrays_made(); }

  bool is_recomputing() const { return is_recomputing_; }
  Index first_array() const { return runs_[0].start; }

  // Sees every operation, tracked or not. What the function did not make itself is known by its serial number.
  // `inputs` stands for its arguments and for all that went into its operands.
  void note(const TensorImpl& result, const Recorded& call, Digest inputs) {
    Run& run = runs_[is_recomputing_ ? 1 : 0];
    run.calls = mix_layout(run.calls, result.layout);
    run.inputs = mix(run.inputs, inputs);
    for (int k = 0; k < call.count; ++k) {
      const Use& use = call.uses[k];
      if (use.given == nullptr || !*use.given) continue;
      const TensorImpl& x = **use.given;
      if (x.serial >= run.start || (x.serial >= runs_[0].start && x.serial < runs_[0].end)) continue;
      run.calls = mix_index(run.calls, x.serial);
      run.versions = mix_index(run.versions, x.version);
    }
  }

  void add(const Ref<GradNode>& node) {
    const Index place = runs_[is_recomputing_ ? 1 : 0].nodes++;
    if (!is_recomputing_) {
      node->region = Ref<Erased>::share(*this);
      node->place_in_region = place;
    } else if (to_size(place) < recomputed_.size()) {
      recomputed_[to_size(place)] = node;
    }
  }

  // The node of the second run that has what `node` would have saved.
  Ref<GradNode> take_recomputed(const GradNode& node) {
    if (!std::exchange(is_recomputing_, true)) {
      recomputed_.grow_to(to_size(runs_[0].nodes));
      recompute_forward();
    }
    const bool has_same_calls = runs_[0].calls == runs_[1].calls && runs_[0].nodes == runs_[1].nodes;
    if (has_same_calls && runs_[0].versions != runs_[1].versions) fail_as_written(node);
    if (!has_same_calls || runs_[0].inputs != runs_[1].inputs) {
      fail_on(node.mesh.rank().index(), node.site,
              "typeshard: the function given to recompute did something else the second time, or read other data; pass "
              "what changes, such as a loop's index or a key, as an argument");
    }
    return std::move(recomputed_[to_size(node.place_in_region)]);
  }

 private:
  struct Run {
    Index start = 0, end = 0, nodes = 0;
    Digest calls = 0, versions = 0, inputs = 0;
  };

  virtual void recompute_forward() = 0;

  Run runs_[2];
  bool is_recomputing_ = false;
  FixedArray<Ref<GradNode>> recomputed_;
};

}  // namespace typeshard::detail::autograd
