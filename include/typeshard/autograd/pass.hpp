// One backward pass: finds the steps that lead to a result, and gives each its turn, latest first. That order is the
// same on every rank, so their collectives match.
#pragma once

#include <concepts>
#include <cstddef>
#include <utility>

#include "typeshard/autograd/checkpoint.hpp"
#include "typeshard/autograd/context.hpp"
#include "typeshard/autograd/reducer.hpp"
#include "typeshard/core/trace.hpp"

namespace typeshard::detail::autograd {

// A list of steps through their `next`, which frees them one at a time.
class GradNodeList {
 public:
  GradNodeList() = default;
  GradNodeList(const GradNodeList&) = delete;
  GradNodeList& operator=(const GradNodeList&) = delete;
  ~GradNodeList() {
    while (first_) pop();
  }

  GradNode* first() const { return first_.get(); }

  void push(Ref<GradNode> step) {
    step->next = std::move(first_);
    first_ = std::move(step);
  }

  Ref<GradNode> pop() {
    Ref<GradNode> step = std::move(first_);
    first_ = std::move(step->next);
    return step;
  }

  // Latest first. A radix sort, which needs no more than these lists.
  void sort() {
    Index differing = 0;
    for (const GradNode* step = first(); step != nullptr; step = step->next.get()) {
      differing |= step->sequence ^ first_->sequence;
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
  // `visit` differs from that of every earlier pass.
  Pass(const Sums& sums, ReplicaSets& replica_sets, Reducer& reducer, Index visit)
      : sums_(sums), replica_sets_(replica_sets), reducer_(reducer), visit_(visit) {}
  Pass(const Pass&) = delete;
  Pass& operator=(const Pass&) = delete;

  ~Pass() {
    for (GradNodeList* list : {&found_, &steps_, &leaves_}) {
      for (GradNode* step = list->first(); step != nullptr; step = step->next.get()) {
        if (!step->is_waiting) step->terms = {};
        step->restored = {};
        if (step->fsdp_hook) step->fsdp_hook->reset();
      }
    }
  }

  // Throws whatever can be known in advance before any gradient has changed.
  void prepare(GradNode& root) {
    find(root);
    while (found_.first() != nullptr) {
      GradNodeList& list = found_.first()->is_leaf() ? leaves_ : steps_;
      list.push(found_.pop());
      examine(*list.first());
    }
    steps_.sort();
    FsdpHook* previous = nullptr;
    for (const GradNode* step = steps_.first(); step != nullptr; step = step->next.get()) {
      for (const Edge& edge : step->edges) {
        if (!edge.source || !edge.source->fsdp_hook) continue;
        const bool is_read = edge.is_needed || step->region;
        if (edge.source->fsdp_hook->expect(edge.source->slot, is_read, previous))
          previous = edge.source->fsdp_hook.get();
      }
    }
  }

  void run(GradNode& root, Array seed) {
    sums_.deposit(root, std::move(seed));
    if (root.is_leaf()) settle(root);
    while (GradNode* step = steps_.first()) {
      take_turn(*step);
      release(*step);
      steps_.pop();
    }
  }

  // Whether it goes through a `with_loss`.
  bool has_auxiliary_loss() const { return has_auxiliary_loss_; }

  // Those that keep the gradients: under FSDP, the shards'.
  template <std::invocable<GradNode&> Visit>
  void for_each_leaf(Visit visit) const {
    for (GradNode* leaf = leaves_.first(); leaf != nullptr; leaf = leaf->next.get()) {
      if (GradNode* own = leaf->fsdp_hook ? origin_of(*leaf->fsdp_hook->shard(leaf->slot)) : leaf) visit(*own);
    }
  }

 private:
  void find(GradNode& step) {
    if (std::exchange(step.visit, visit_) == visit_) return;
    step.readers = 0;
    found_.push(Ref<GradNode>::share(step));
  }

  void examine(const GradNode& step) {
    if (step.is_spent && step.is_leaf()) {
      fail_on(step.mesh.rank().index(), step.site,
              "typeshard: fully_shard split this parameter after the forward pass used it; call it before", "");
    }
    if (step.is_spent) {
      fail_on(step.mesh.rank().index(), step.site,
              "typeshard: backward has already passed through this operation and freed what it saved; add the losses "
              "and call backward once, or run the forward pass again",
              "");
    }
    if (step.has_written_operand) fail_as_written(step);
    if (!step.is_leaf() && step.fn->kind == GradFn::Kind::auxiliary_loss) {
      has_auxiliary_loss_ = has_auxiliary_loss_ || step.edges[1].is_wanted;
    }
    for (const Edge& edge : step.edges) {
      if (is_stale(edge)) fail_as_written(step);
      if (!edge.source) continue;
      find(*edge.source);
      ++edge.source->readers;
    }
  }

  void take_turn(GradNode& step) {
    const Traced traced = gradient_span(step.site);
    const Ref<GradNode> twin =
        step.region ? static_cast<CheckpointRegion&>(*step.region).take_twin(step) : Ref<GradNode>();
    Rank& rank = step.mesh.rank();
    Lineage lineage = std::exchange(step.gradient_lineage, {});
    rank.log().merge(lineage, step.lineage);
    for (const Edge& edge : step.edges) {
      if (!edge.is_wanted || edge.source->layout.axes == 0 || !rank.keeps_lineage()) continue;
      // Copies of a smaller mesh may have done different work.
      const bool is_smaller = step.mesh.size() < edge.source->mesh.size() && step.mesh.lies_within(edge.source->mesh);
      rank.log().merge(edge.source->gradient_lineage, is_smaller ? within_copies(lineage, step.mesh) : lineage);
    }
    const OpScope scope(rank, std::move(lineage));
    while (step.terms) NodeBackward<>(sums_, replica_sets_, step, twin ? *twin : step).run();
  }

  // A step that is there only to be repeated may serve other passes too.
  void release(GradNode& step) {
    step.restored = {};
    if (step.has_gradient) {
      step.is_spent = true;
      step.region = {};
      step.op_owner = {};
      for (Edge& edge : step.edges) edge.saved = {};
    }
    for (Edge& edge : step.edges) {
      const Ref<GradNode> source = step.has_gradient ? std::move(edge.source) : Ref<GradNode>(edge.source);
      if (source && --source->readers == 0 && source->is_leaf()) settle(*source);
    }
  }

  void settle(GradNode& leaf) {
    if (!leaf.fsdp_hook) return reducer_.settle(leaf);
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
  GradNodeList found_;
  GradNodeList steps_;
  GradNodeList leaves_;
  bool has_auxiliary_loss_ = false;
};

}  // namespace typeshard::detail::autograd
