// Weights' gradients that wait, since nothing else in the backward pass needs them: for a collective that they can
// overlap, or for a gap in a pipeline.
#pragma once

#include <utility>

#include "typeshard/autograd/sums.hpp"
#include "typeshard/core/trace.hpp"
#include "typeshard/runtime/local_product.hpp"

namespace typeshard::detail::autograd {

// A product whose output is a term of an operand's gradient.
struct GradientProduct {
  LocalProduct product;
  Ref<GradNode> operand;
  const ReplicaSet* replica_set = nullptr;
  bool is_in_place = false;

  Array& output() { return product.piece[product.output]; }
  // Micro-batches, and chunks, must not add up in 16 bits.
  bool can_accumulate() { return output()->element_size() > 2; }

  // Lets the product add to the gradient so far, if it can.
  void begin() {
    Array sum = can_accumulate() ? Sums::open_sum(*operand, output()->layout, replica_set) : Array();
    product.adds = is_in_place = static_cast<bool>(sum);
    if (sum) output() = std::move(sum);
  }

  void end(const Sums& sums) {
    Array term = std::move(output());
    product = LocalProduct();
    if (!is_in_place) sums.accumulate(*operand, std::move(term), replica_set);
  }

  void run(const Sums& sums) {
    begin();
    product.run();
    end(sums);
  }
};

// In the order in which they were delayed. Their operands are leaves.
class WeightGradients {
 public:
  struct Entry : Counted {
    GradientProduct gradient;
    Lineage lineage;
    Ref<Entry> next;
  };

  WeightGradients() = default;
  WeightGradients(WeightGradients&& other) noexcept { swap(other); }
  WeightGradients& operator=(WeightGradients&& other) noexcept {
    swap(other);
    return *this;
  }
  ~WeightGradients() {
    while (pop()) {
    }
  }

  Index size() const { return size_; }
  Entry* first() const { return first_.get(); }

  void push(Ref<Entry> entry) {
    Entry* last = std::exchange(last_, entry.get());
    (size_++ == 0 ? first_ : last->next) = std::move(entry);
  }

  // An empty handle if there is none.
  Ref<Entry> pop() {
    Ref<Entry> entry = std::move(first_);
    if (entry) first_ = std::move(entry->next);
    size_ -= entry ? 1 : 0;
    return entry;
  }

 private:
  void swap(WeightGradients& other) noexcept {
    first_.swap(other.first_);
    std::swap(last_, other.last_);
    std::swap(size_, other.size_);
  }

  Ref<Entry> first_;
  Entry* last_ = nullptr;
  Index size_ = 0;
};

// Those of one backward pass.
struct DelayedGradients {
  // Q, K and V share a collective. More would only hold memory.
  static constexpr Index most_waiting = 4;

  const Sums& sums;
  // If set, all of them go here, for a later pass of a pipeline.
  WeightGradients* for_later = nullptr;
  // Each counts among its leaf's `readers`, until the pass takes it from `computed`.
  WeightGradients waiting{};
  WeightGradients computed{};

  void compute() {
    while (Ref<WeightGradients::Entry> entry = waiting.pop()) {
      const Traced traced = gradient_span(entry->gradient.product.site);
      entry->gradient.run(sums);
      computed.push(std::move(entry));
    }
  }

  Overlapped as_overlapped() {
    if (waiting.size() == 0) return {};
    return {[](void* self) { static_cast<DelayedGradients*>(self)->compute(); }, this};
  }
};

}  // namespace typeshard::detail::autograd
