// One backward pass: finds the steps that lead to a result, and gives each its turn, latest first. That order is the
// same on every rank, so their collectives match.
#pragma once

#include <cstddef>
#include <utility>

#include "typeshard/autograd/reducer.hpp"
#include "typeshard/autograd/turn.hpp"

namespace typeshard::detail::autograd {

// A list of steps through their `next`, which frees them one at a time.
class Steps {
 public:
  Steps() = default;
  Steps(const Steps&) = delete;
  Steps& operator=(const Steps&) = delete;
  ~Steps() {
    while (first_) pop();
  }

  Step* first() const { return first_.get(); }

  void push(Ref<Step> step) {
    step->next = std::move(first_);
    first_ = std::move(step);
  }

  Ref<Step> pop() {
    Ref<Step> step = std::move(first_);
    first_ = std::move(step->next);
    return step;
  }

  // Latest first. A radix sort, which needs no more than these lists.
  void sort() {
    Index differing = 0;
    for (const Step* step = first(); step != nullptr; step = step->next.get()) {
      differing |= step->sequence ^ first_->sequence;
    }
    for (int shift = 0; differing >> shift != 0; ++shift) {
      Steps by_bit[2];
      while (first_) by_bit[first_->sequence >> shift & 1].push(pop());
      for (Steps& half : by_bit) {
        while (half.first_) push(half.pop());
      }
    }
  }

 private:
  Ref<Step> first_;
};

class Pass {
 public:
  // `visit` differs from that of every earlier pass.
  Pass(const Sums& sums, Reducer& reducer, Index visit) : sums_(sums), reducer_(reducer), visit_(visit) {}
  Pass(const Pass&) = delete;
  Pass& operator=(const Pass&) = delete;

  // After a failure, what was found but not finished is left as if no pass had begun.
  ~Pass() {
    for (Steps* list : {&found_, &steps_, &leaves_}) {
      for (Step* step = list->first(); step != nullptr; step = step->next.get()) {
        if (!step->is_waiting) step->terms = {};
        step->restored = {};
        if (step->lender) step->lender->reset();
      }
    }
  }

  // Throws whatever can be known in advance before any gradient has changed.
  void prepare(Step& root) {
    find(root);
    while (found_.first() != nullptr) {
      Steps& list = found_.first()->is_leaf() ? leaves_ : steps_;
      list.push(found_.pop());
      examine(*list.first());
    }
    steps_.sort();
    Lender* previous = nullptr;
    for (const Step* step = steps_.first(); step != nullptr; step = step->next.get()) {
      for (const Edge& edge : step->edges) {
        if (!edge.source || !edge.source->lender) continue;
        const bool is_read = edge.is_needed || step->region;
        if (edge.source->lender->expect(edge.source->slot, is_read, previous)) previous = edge.source->lender.get();
      }
    }
  }

  void run(Step& root, Array seed) {
    sums_.deposit(root, std::move(seed), copies_of(root.mesh));
    if (root.is_leaf()) settle(root);
    while (Step* step = steps_.first()) {
      take_turn(*step);
      release(*step);
      steps_.pop();
    }
  }

 private:
  void find(Step& step) {
    if (std::exchange(step.visit, visit_) == visit_) return;
    step.readers = 0;
    found_.push(Ref<Step>::share(step));
  }

  void examine(const Step& step) {
    if (step.is_spent) {
      fail_on(step.mesh.rank().index(), step.site,
              "typeshard: backward has already passed through this operation and freed what it saved; add the losses "
              "and call backward once, or run the forward pass again",
              "");
    }
    if (step.has_written_operand) fail_as_written(step);
    for (const Edge& edge : step.edges) {
      if (is_stale(edge)) fail_as_written(step);
      if (!edge.source) continue;
      find(*edge.source);
      ++edge.source->readers;
    }
  }

  void take_turn(Step& step) {
    const Ref<Step> again = step.region ? second_run_of(step) : Ref<Step>();
    while (step.terms) Turn(sums_, step, again ? *again : step, step.terms->copies).run();
  }

  static Ref<Step> second_run_of(const Step& step) {
    Region& region = *step.region;
    if (region.again.size() == 0) region.run_again(step);
    Ref<Step> again = std::move(region.again[to_size(step.place_in_region)]);
    if (!again || again->layout != step.layout || again->edges.size() != step.edges.size() ||
        again->derivative != step.derivative) {
      fail_as_unrepeatable(step.mesh, step.site);
    }
    for (std::size_t k = 0; k < step.edges.size(); ++k) {
      if (step.edges[k].is_needed && again->edges[k].version != step.edges[k].version) fail_as_written(step);
    }
    return again;
  }

  void release(Step& step) {
    step.is_spent = true;
    step.restored = {};
    step.region = {};
    step.closure = {};
    for (Edge& edge : step.edges) edge.saved = {};
    for (Edge& edge : step.edges) {
      const Ref<Step> source = std::move(edge.source);
      if (source && --source->readers == 0 && source->is_leaf()) settle(*source);
    }
  }

  void settle(Step& leaf) {
    if (!leaf.lender) return reducer_.settle(leaf);
    leaf.lender->arrive(leaf.slot, leaf.terms ? sums_.take(leaf, any_copies, always) : Array(), reducer_);
  }

  const Sums& sums_;
  Reducer& reducer_;
  Index visit_;
  Steps found_;
  Steps steps_;
  Steps leaves_;
};

}  // namespace typeshard::detail::autograd
