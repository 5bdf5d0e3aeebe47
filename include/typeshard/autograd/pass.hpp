// One backward pass: finds the nodes that lead to a result, and differentiates them in reverse creation order. That is
// the same on every rank, so their collectives match.
#pragma once

#include <concepts>
#include <utility>

#include "typeshard/autograd/checkpoint.hpp"
#include "typeshard/autograd/context.hpp"
#include "typeshard/autograd/reducer.hpp"
#include "typeshard/core/trace.hpp"

namespace typeshard::detail::autograd {

// A list of nodes through their `next`, which frees them one at a time.
class GradNodeList {
 public:
  GradNodeList() = default;
  GradNodeList(const GradNodeList&) = delete;
  GradNodeList& operator=(const GradNodeList&) = delete;
  ~GradNodeList() {
    while (first_) pop();
  }

  GradNode* first() const { return first_.get(); }

  void push(Ref<GradNode> node) {
    node->next = std::move(first_);
    first_ = std::move(node);
  }

  Ref<GradNode> pop() {
    Ref<GradNode> node = std::move(first_);
    first_ = std::move(node->next);
    return node;
  }

  // Latest first. A radix sort, which needs no more than these lists.
  void sort() {
    Index differing = 0;
    for (const GradNode* node = first(); node != nullptr; node = node->next.get()) {
      differing |= node->sequence ^ first_->sequence;
    }
    for (int shift = 0; differing >> shift != 0; ++shift) {
      GradNodeList by_bit[2];
      while (first_) by_bit[first_->sequence >> shift & 1].push(pop());
      for (GradNodeList& half : by_bit) {
        while (half.first_) push(half.pop());
      }
    }
  }

 private:
  Ref<GradNode> first_;
};

class Pass {
 public:
  // `visit` differs from that of every earlier pass. If `for_later` is set, products leave weights' gradients there.
  Pass(const Sums& sums, ReplicaSets& replica_sets, Reducer& reducer, Index visit, WeightGradients* for_later = nullptr)
      : sums_(sums), replica_sets_(replica_sets), reducer_(reducer), visit_(visit), delayed_{sums, for_later} {}
  Pass(const Pass&) = delete;

  ~Pass() {
    for (GradNodeList* list : {&found_, &nodes_, &leaves_}) {
      for (GradNode* node = list->first(); node != nullptr; node = node->next.get()) {
        if (!node->is_waiting) node->terms = {};
        node->restored = {};
        if (node->fsdp_hook) node->fsdp_hook->reset();
      }
    }
  }

  // Throws whatever can be known in advance before any gradient has changed.
  void prepare(GradNode& root) {
    find(root);
    while (found_.first() != nullptr) {
      GradNodeList& list = found_.first()->is_leaf() ? leaves_ : nodes_;
      list.push(found_.pop());
      check_and_expand(*list.first());
    }
    nodes_.sort();
    FsdpHook* previous = nullptr;
    for (const GradNode* node = nodes_.first(); node != nullptr; node = node->next.get()) {
      for (const Edge& edge : node->edges) {
        if (!edge.source || !edge.source->fsdp_hook) continue;
        const bool is_read = edge.is_needed || node->region;
        if (edge.source->fsdp_hook->expect(edge.source->slot, is_read, previous))
          previous = edge.source->fsdp_hook.get();
      }
    }
  }

  void run(GradNode& root, Array seed) {
    sums_.accumulate(root, std::move(seed));
    if (root.is_leaf()) finalize(root);
    while (GradNode* node = nodes_.first()) {
      // Ranks that share the next node's mesh, but not that of the waiting gradients, need not have any.
      if (const WeightGradients::Entry* entry = delayed_.waiting.first()) {
        const DeviceMesh& mesh = entry->gradient.operand->mesh;
        if (!mesh.lies_within(node->mesh) || !node->mesh.lies_within(mesh)) compute_waiting();
      }
      differentiate(*node);
      release(*node);
      nodes_.pop();
      release_computed();
    }
    compute_waiting();
  }

  // Instead of `prepare` and `run`: computes what an earlier pass left for later.
  TYPESHARD_COLD void run(WeightGradients gradients) {
    for (const WeightGradients::Entry* entry = gradients.first(); entry != nullptr; entry = entry->next.get()) {
      GradNode& leaf = *entry->gradient.operand;
      find(leaf);
      ++leaf.readers;
      if (!leaf.fsdp_hook) continue;
      leaf.fsdp_hook->expect(leaf.slot, false, nullptr);
      leaf.mesh.rank().log().merge(leaf.gradient_lineage, entry->lineage);
    }
    while (found_.first() != nullptr) leaves_.push(found_.pop());
    while (Ref<WeightGradients::Entry> entry = gradients.pop()) {
      delayed_.waiting.push(std::move(entry));
      compute_waiting();
    }
  }

  // Whether it goes through a `with_loss`.
  bool has_auxiliary_loss() const { return has_auxiliary_loss_; }

  // The leaves that hold the gradients: under FSDP, the shards'.
  template <std::invocable<GradNode&> Visit>
  void for_each_leaf(Visit visit) const {
    for (GradNode* leaf = leaves_.first(); leaf != nullptr; leaf = leaf->next.get()) {
      if (GradNode* own = holder_of_gradient(*leaf)) visit(*own);
    }
  }

 private:
  void find(GradNode& node) {
    if (std::exchange(node.visit, visit_) == visit_) return;
    node.readers = 0;
    found_.push(Ref<GradNode>::share(node));
  }

  void check_and_expand(const GradNode& node) {
    if (node.is_freed && node.is_leaf()) {
      fail_on(node.mesh.rank().index(), node.site,
              "typeshard: fully_shard split this parameter after the forward pass used it; call it before");
    }
    if (node.is_freed) {
      fail_on(node.mesh.rank().index(), node.site,
              "typeshard: backward has already passed through this operation and freed what it saved; add the losses "
              "and call backward once, or run the forward pass again");
    }
    if (node.has_written_operand) fail_as_written(node);
    if (!node.is_leaf() && node.fn->kind == GradFn::Kind::auxiliary_loss) {
      has_auxiliary_loss_ = has_auxiliary_loss_ || node.edges[1].needs_grad;
    }
    for (const Edge& edge : node.edges) {
      if (is_stale(edge)) fail_as_written(node);
      if (!edge.source) continue;
      find(*edge.source);
      ++edge.source->readers;
    }
  }

  void differentiate(GradNode& node) {
    const Traced traced = gradient_span(node.site);
    const Ref<GradNode> recomputed =
        node.region ? static_cast<CheckpointRegion&>(*node.region).take_recomputed(node) : Ref<GradNode>();
    Rank& rank = node.mesh.rank();
    Lineage lineage = std::exchange(node.gradient_lineage, {});
    rank.log().merge(lineage, node.lineage);
    for (const Edge& edge : node.edges) {
      if (!edge.needs_grad || edge.source->layout.axes == 0 || !rank.keeps_lineage()) continue;
      // Copies of a smaller mesh may have done different work.
      const bool is_smaller = node.mesh.size() < edge.source->mesh.size() && node.mesh.lies_within(edge.source->mesh);
      rank.log().merge(edge.source->gradient_lineage, is_smaller ? within_copies(lineage, node.mesh) : lineage);
    }
    const OpScope scope(rank, std::move(lineage));
    while (node.terms) NodeBackward<>(delayed_, replica_sets_, node, recomputed ? *recomputed : node).run();
  }

  // A node that exists only to be rematerialized may serve other passes too.
  void release(GradNode& node) {
    node.restored = {};
    if (node.has_gradient) {
      node.is_freed = true;
      node.region = {};
      node.op_owner = {};
      for (Edge& edge : node.edges) edge.saved = {};
    }
    for (Edge& edge : node.edges) {
      const Ref<GradNode> source = node.has_gradient ? std::move(edge.source) : Ref<GradNode>(edge.source);
      if (source && --source->readers == 0 && source->is_leaf()) finalize(*source);
    }
  }

  void compute_waiting() {
    delayed_.compute();
    release_computed();
  }

  void release_computed() {
    while (const Ref<WeightGradients::Entry> entry = delayed_.computed.pop()) {
      if (GradNode& leaf = *entry->gradient.operand; --leaf.readers == 0) finalize(leaf);
    }
  }

  void finalize(GradNode& leaf) {
    if (!leaf.fsdp_hook) return reducer_.finalize(leaf);
    // It may have been frozen since the forward pass.
    if (!leaf.collects()) leaf.terms = {};
    const OpScope scope(leaf.mesh.rank(), std::exchange(leaf.gradient_lineage, {}));
    if (leaf.terms)
      leaf.mesh.rank().log().merge(origin_of(*leaf.fsdp_hook->shard(leaf.slot))->gradient_lineage, scope.lineage());
    leaf.fsdp_hook->arrive(leaf.slot, leaf.terms ? sums_.take(leaf, nullptr, always) : Array(), reducer_);
  }

  const Sums& sums_;
  ReplicaSets& replica_sets_;
  Reducer& reducer_;
  Index visit_;
  DelayedGradients delayed_;
  GradNodeList found_;
  GradNodeList nodes_;
  GradNodeList leaves_;
  bool has_auxiliary_loss_ = false;
};

}  // namespace typeshard::detail::autograd
