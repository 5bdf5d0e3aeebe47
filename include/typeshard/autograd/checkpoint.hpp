// Operations that are run again in the backward pass instead of saving what they need, and the check that they were
// the same both times.
#pragma once

#include <initializer_list>
#include <utility>

#include "typeshard/autograd/node.hpp"

namespace typeshard::detail::autograd {

[[noreturn]] TYPESHARD_COLD inline void fail_as_written(const GradNode& step) {
  fail_on(step.mesh.rank().index(), step.site,
          "typeshard: a tensor that backward needs was written after the forward pass made or read it; write to a "
          "clone, or after backward",
          "");
}

class CheckpointRegion : public Erased {
 public:
  // Around each run.
  void begin(const Rank& rank) { runs_[is_again_ ? 1 : 0].start = rank.arrays_made(); }
  void end(const Rank& rank) { runs_[is_again_ ? 1 : 0].end = rank.arrays_made(); }

  bool is_again() const { return is_again_; }
  Index first_array() const { return runs_[0].start; }

  // Sees every operation, tracked or not. What the function did not make itself is known by its serial number.
  // `inputs` stands for its arguments and for all that went into its operands.
  void note(const TensorImpl& result, const Recorded& call, Digest inputs) {
    Run& run = runs_[is_again_ ? 1 : 0];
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

  void add(const Ref<GradNode>& step) {
    const Index place = runs_[is_again_ ? 1 : 0].steps++;
    if (!is_again_) {
      step->region = Ref<Erased>::share(*this);
      step->place_in_region = place;
    } else if (to_size(place) < again_.size()) {
      again_[to_size(place)] = step;
    }
  }

  // The step of the second run that has what `step` would have saved.
  Ref<GradNode> take_twin(const GradNode& step) {
    if (!std::exchange(is_again_, true)) {
      again_.grow_to(to_size(runs_[0].steps));
      run_again();
    }
    const bool has_same_calls = runs_[0].calls == runs_[1].calls && runs_[0].steps == runs_[1].steps;
    if (has_same_calls && runs_[0].versions != runs_[1].versions) fail_as_written(step);
    if (!has_same_calls || runs_[0].inputs != runs_[1].inputs) {
      fail_on(step.mesh.rank().index(), step.site,
              "typeshard: the function given to recompute did something else the second time, or read other data; pass "
              "what changes, such as a loop's index or a key, as an argument",
              "");
    }
    return std::move(again_[to_size(step.place_in_region)]);
  }

 private:
  struct Run {
    Index start = 0, end = 0, steps = 0;
    Digest calls = 0, versions = 0, inputs = 0;
  };

  virtual void run_again() = 0;

  Run runs_[2];
  bool is_again_ = false;
  FixedArray<Ref<GradNode>> again_;
};

}  // namespace typeshard::detail::autograd
