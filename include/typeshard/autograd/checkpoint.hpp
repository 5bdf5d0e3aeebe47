// What the backward pass recomputes instead of having it saved: checkpointed regions, which must do the same both
// times, and single cheap results. All ranks decide alike.
#pragma once

#include <utility>

#include "typeshard/autograd/node.hpp"
#include "typeshard/autograd/sums.hpp"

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

inline bool is_restorable(const GradNode* node) {
  return node != nullptr && (node->fsdp_hook || node->is_rematerialized);
}

// The nodes of a chain are rematerialized by recursion, and their results are all alive at once.
inline bool ends_long_chain(const GradNode* node) {
  constexpr int longest = 16;
  int length = 0;
  for (; node != nullptr && node->is_rematerialized && length < longest; node = node->edges[0].source.get()) ++length;
  return length == longest;
}

// Equal for two views of one order of ranks if they cut a tensor alike, whatever they call their axes.
inline Digest cuts_of(const Layout& layout) {
  Digest cuts = 0;
  Index stride = 1;
  for (int a = layout.axes - 1; a >= 0; stride *= layout.size[a--]) {
    const Placement& p = layout.placement[a];
    if (!p.is_shard() || layout.size[a] == 1) continue;
    cuts = mix_index(mix_index(mix_index(mix_index(cuts, p.dim), p.order), layout.size[a]), stride);
    if (const SplitRule* split = split_of(layout, a)) cuts = mix(cuts, split->digest);
  }
  return mix_index(cuts, stride);
}

inline bool stays_in_place(const TensorImpl& x, const TensorImpl& result) {
  if (&x.mesh == &result.mesh) return !communicates(x.layout, result.layout);
  return partial_axes(result.layout) == 0 && cuts_of(x.layout) == cuts_of(result.layout) &&
         x.mesh.order() == result.mesh.order();
}

// A cheap function of what is saved anyway; a gather under SavePieces; or another form of a value that is not saved,
// which saving would keep after all.
inline bool is_worth_rematerializing(const Recorded& call, const TensorImpl& result) {
  const GradFn::Kind kind = call.fn.kind;
  if (kind != GradFn::Kind::redistribute && (call.fn.rematerialize == nullptr || call.has_communicated)) return false;
  const TensorImpl& x = **call.uses[0].given;
  const GradNode* source = origin_of(x);
  // A chain of them would all be recomputed at once.
  if (kind == GradFn::Kind::operation) return source == nullptr || !source->is_rematerialized;
  if (partial_axes(x.layout) != 0) return false;
  if (kind == GradFn::Kind::redistribute && &x.mesh == &result.mesh && x.rank().gradients().saves_pieces &&
      group_size(x.layout, shard_axes(x.layout) & ~shard_axes(result.layout)) > 1) {
    return true;
  }
  return is_restorable(source) && !ends_long_chain(source) && (kind == GradFn::Kind::view || stays_in_place(x, result));
}

}  // namespace typeshard::detail::autograd
