// The graph that the tape records. A tracked array owns the node that made it, and a node owns its operands' nodes.
#pragma once

#include <cstddef>
#include <utility>

#include "typeshard/core/fixed_array.hpp"
#include "typeshard/runtime/redistribute.hpp"
#include "typeshard/runtime/tape.hpp"

namespace typeshard::detail::autograd {

struct ReplicaSet;
struct GradNode;
class Reducer;

// Part of a gradient. Parts in different placements stay apart until the sum is needed.
struct Term : Counted {
  Array value;
  const ReplicaSet* replica_set;
  Ref<Term> next;
};

// One input of a node, or a value that it saved.
struct Edge {
  // Empty if the operand is not tracked.
  Ref<GradNode> source;
  // As the kernel saw it.
  Layout layout;
  bool needs_grad = false;
  bool is_needed = false;
  Mask saved_as = 0;
  // Empty if it is not needed, or will be rematerialized. It is no handle of the user's, which could come to own this
  // node.
  Array saved;
  Ref<VersionGuard> version_guard;
  // Of the shard, if FSDP gathers the operand.
  Index version = 0;
};

// An FSDP unit, as the tape sees it: its parameters have values only while it has them gathered. Each has a slot.
struct FsdpHook : Erased {
  // What this rank keeps of the parameter: a leaf, which gets the parameter's gradient.
  virtual const Array& shard(int slot) const = 0;

  // The calls of one backward pass. First, each use of a parameter is announced, in the order of the pass; the result
  // is whether this is the first that reads the unit's values, and `previous` is the last that answered so.
  virtual bool expect(int slot, bool is_read, FsdpHook* previous) = 0;
  virtual Array restore(int slot, const CallSite& site) = 0;
  // After a parameter's last use. The gradient is empty if it is frozen.
  virtual void arrive(int slot, Array gradient, Reducer& reducer) = 0;
  virtual void reset() noexcept = 0;
};

struct GradNode : Erased {
  GradNode(const TensorImpl& value, std::size_t uses, const CallSite& call)
      : mesh(value.mesh), layout(value.layout), version(value.version), site(call), edges(uses) {}
  GradNode(const GradNode&) = delete;

  // A loop, since a graph may be deeper than the stack.
  ~GradNode() override {
    Ref<GradNode> orphans;
    release_edges(orphans);
    while (orphans) {
      const Ref<GradNode> node = std::move(orphans);
      orphans = std::move(node->next);
      node->release_edges(orphans);
    }
  }

  bool is_leaf() const { return edges.size() == 0; }
  bool collects() const { return fsdp_hook ? static_cast<bool>(fsdp_hook->shard(slot)->origin) : has_gradient; }

  // Of the array that it made.
  const DeviceMesh& mesh;
  Layout layout;
  Index version;

  CallSite site;
  // Counts the rank's nodes; for a leaf, the leaves of its mesh, which every member counts alike.
  Index sequence = 0;
  FixedArray<Edge> edges;
  // Null for a leaf.
  const GradFn* fn = nullptr;
  // A copy of the operation's struct, and its owner.
  const void* op = nullptr;
  Ref<Erased> op_owner;
  int result = 0;
  Mask factors = 0;
  Ref<Erased> region;
  Index place_in_region = 0;
  // Its consumers do not save its result: it is recomputed for them, once, into `restored`.
  bool is_rematerialized = false;
  // False for one that is recorded only to be rematerialized.
  bool has_gradient = true;
  // Whether it depends on a tracked LocalTensor, and on a tracked Tensor.
  bool has_local_leaf = false;
  bool has_shared_leaf = false;
  // An operand was written after the node that made it, so that node no longer says how.
  bool has_written_operand = false;
  // Backward has passed through it; or it is a leaf whose tensor FSDP has taken over since.
  bool is_freed = false;

  // How its result was made, and the gradient that has come for it so far; in a leaf, since zero_grad.
  Lineage lineage;
  Lineage gradient_lineage;

  // Leaves only.
  Array gradient;
  // The gradient is zeros that were made to be read. Unless they are written, an optimizer still skips the leaf.
  bool is_placeholder = false;
  // A pass that was adding to it failed, so what it holds depends on the mesh.
  bool is_grad_invalid = false;
  // Even inside accumulate_grad: another stage of a pipeline is waiting for it.
  bool is_finished_at_once = false;
  // The gradient includes that of a `with_loss` which got no loss scale.
  bool has_unscaled_loss = false;
  // The rank along a pipeline's axis whose `train` last added to the gradient. If that was summed with other stages'
  // by `tie`: a digest of those stages, and the launch's number for our peer in the first of them.
  int pipeline_rank = -1;
  int first_tied_rank = -1;
  Digest tie = 0;
  // In reproducible mode, how many operations added to the gradient in each micro-batch of the last accumulation.
  Index use_count = 0;
  Ref<FsdpHook> fsdp_hook;
  int slot = 0;

  // The state of a backward pass.
  Ref<Term> terms;
  Array restored;
  Index visit = 0;
  Index readers = 0;
  bool is_waiting = false;
  Ref<GradNode> next;

 private:
  void release_edges(Ref<GradNode>& orphans) {
    for (Edge& edge : edges) edge.saved = {};
    region = {};
    for (Edge& edge : edges) {
      Ref<GradNode> source = std::move(edge.source);
      if (!source || source->is_shared()) continue;
      source->next = std::move(orphans);
      orphans = std::move(source);
    }
  }
};

inline GradNode* origin_of(const TensorImpl& x) { return static_cast<GradNode*>(x.origin.get()); }

// What this rank keeps of a parameter: under FSDP its shard, and otherwise the parameter itself.
inline const Array& stored(const Array& x) {
  const GradNode* leaf = origin_of(*x);
  return leaf != nullptr && leaf->fsdp_hook ? leaf->fsdp_hook->shard(leaf->slot) : x;
}

// Under FSDP, the shard's leaf, which is null if the parameter is frozen.
inline GradNode* holder_of_gradient(GradNode& leaf) {
  return leaf.fsdp_hook ? origin_of(*leaf.fsdp_hook->shard(leaf.slot)) : &leaf;
}

// The leaf that collects the gradient of a stored array. Its `gradient` is empty until one arrives.
inline GradNode& finished_leaf(const TensorImpl& x, const CallSite& site, bool is_read = true) {
  GradNode* leaf = origin_of(x);
  const char* problem = nullptr;
  if (leaf == nullptr || !leaf->is_leaf()) {
    problem =
        "typeshard: only a tensor on which requires_grad() was called keeps its gradient, and assigning to a handle "
        "replaces its tensor; to update one, write into it, as in redistribute_into(w, w - step)";
  } else if (leaf->fsdp_hook) {
    problem = "typeshard: no rank holds this gradient, since fully_shard has split it; use gather_grad(w)";
  } else if (x.rank().gradients().accumulating > 0) {
    problem = "typeshard: gradients are unfinished inside accumulate_grad; read them after it returns";
  } else if (is_read && leaf->is_grad_invalid) {
    problem = "typeshard: a failure has left this gradient unfinished; call zero_grad, and start the step again";
  }
  if (problem != nullptr) fail_on(x.rank().index(), site, problem);
  return *leaf;
}

// Once its user has overwritten a leaf's gradient, it is a tensor like any other.
inline void label_gradient(const GradNode& leaf) {
  if (!leaf.gradient->is_overwritten) leaf.gradient->lineage = leaf.gradient_lineage;
}

[[gnu::noinline]] inline Array gradient_of(const Array& x, const CallSite& site) {
  const TensorImpl& value = described(x, site);
  GradNode& leaf = finished_leaf(value, site);
  if (!leaf.gradient) {
    leaf.gradient = allocate(value.mesh, leaf.layout, value.box, site);
    leaf.is_placeholder = true;
    fill_identity(*leaf.gradient, Reduction::sum);
  }
  leaf.gradient->is_gradient = true;
  label_gradient(leaf);
  if (leaf.layout == value.layout) return leaf.gradient;
  Array terms = move_to(*leaf.gradient, {value.mesh, value.layout}, site);
  terms->lineage = leaf.gradient->lineage;
  return terms;
}

[[gnu::noinline]] inline void forget_gradient(const Array& x, const CallSite& site) {
  described(x, site);
  if (!stored(x)->origin) return;
  GradNode& leaf = finished_leaf(*stored(x), site, false);
  leaf.gradient = {};
  leaf.gradient_lineage = {};
  leaf.is_grad_invalid = leaf.has_unscaled_loss = false;
}

[[gnu::noinline]] inline void freeze(const Array& x, const CallSite& site) {
  described(x, site).is_frozen = true;
  stored(x)->origin = {};
}

}  // namespace typeshard::detail::autograd
