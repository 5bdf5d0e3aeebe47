// Brings each leaf's gradient into the leaf's own placements while the backward pass goes on. Small sums travel
// together. What is sent when depends only on global sizes, so that all ranks decide alike.
#pragma once

#include <utility>

#include "typeshard/autograd/sums.hpp"

namespace typeshard::detail::autograd {

// A leaf's part of a gradient bucket, in a list.
struct BucketEntry : Counted {
  BucketEntry(GradNode& owner, Array part, Ref<BucketEntry> rest)
      : leaf(Ref<GradNode>::share(owner)), value(std::move(part)), next(std::move(rest)) {}

  Ref<GradNode> leaf;
  // Until it is packed.
  Array value;
  // Where it lies in the message that arrives, and what it is by then.
  Index offset = 0;
  Layout layout;
  Ref<BucketEntry> next;
};

inline void invalidate_grad(GradNode& leaf) noexcept {
  leaf.is_grad_invalid = true;
  leaf.is_waiting = false;
  leaf.terms = {};
}

class Reducer {
 public:
  explicit Reducer(const Sums& sums) : sums_(sums) {}

  // Nothing more will be added to the leaf's terms in this pass.
  void finalize(GradNode& leaf) {
    if (!leaf.terms) return;
    const OpScope scope(leaf.mesh.rank(), leaf.gradient_lineage);
    if (leaf.mesh.rank().gradients().accumulating > 0 && !leaf.is_finished_at_once &&
        (size_of(leaf.layout.dtype) == 2 || needs_others(leaf))) {
      if (!std::exchange(leaf.is_waiting, true))
        waiting_ = Ref<BucketEntry>(new BucketEntry(leaf, {}, std::move(waiting_)));
      return;
    }
    sums_.convert_terms(leaf, leaf.layout.dtype);
    const bool is_single = !leaf.terms->next;
    Array term = is_single ? std::move(leaf.terms->value) : sums_.take(leaf, nullptr, always);
    leaf.terms = {};
    // Its own handle, which no other holder of the term will change.
    term = alias(*term, term->mesh, term->layout, term->box);
    // A small gradient that is split where its leaf is not would need a gather of its own. As terms, it can share.
    if (largest_bytes(leaf.layout) <= small_bytes && term->rank().reproducible() == nullptr &&
        communicates(term->layout, leaf.layout)) {
      const Mask unfinished = (shard_axes(term->layout) | partial_axes(term->layout)) & ~shard_axes(leaf.layout);
      const Layout terms = summed_on(leaf.layout, unfinished);
      if (!communicates(term->layout, terms)) term = sums_.moved(std::move(term), terms, leaf);
    }
    const Layout& from = term->layout;
    if (!communicates(from, leaf.layout)) {
      term = sums_.moved(std::move(term), leaf.layout, leaf);
      leaf.gradient = sums_.add(std::move(leaf.gradient), term, leaf.site);
      label(*leaf.gradient, Holding::gradients);
      leaf.is_placeholder = false;
    } else if (whole_layout(from) == leaf.layout && largest_bytes(from) < bucket_bytes) {
      gather(leaf, std::move(term));
    } else {
      send_alone(leaf, term);
    }
  }

  void receive(GradNode& leaf, Array term) {
    sums_.accumulate(leaf, std::move(term));
    finalize(leaf);
  }

  // Waits for the transfer under way, which bounds the memory that messages hold.
  void wait_pending() {
    while (arriving_) {
      const Ref<BucketEntry> entries = std::move(arriving_);
      const Array message = work_.wait(entries->leaf->site);
      for (const BucketEntry* p = entries.get(); p != nullptr; p = p->next.get()) {
        const DeviceMesh& mesh = p->leaf->mesh;
        sums_.accumulate(*p->leaf, alias(*message, mesh, p->layout, own_box(mesh, p->layout), p->offset));
      }
      for (const BucketEntry* p = entries.get(); p != nullptr; p = p->next.get()) finalize(*p->leaf);
    }
  }

  // Starts moving `message` to `layout`. Its entries then become terms of their leaves.
  void send(const Array& message, const Layout& layout, Ref<BucketEntry> entries, Index most_bytes,
            const CallSite& site) {
    label(*message, Holding::gradients);
    wait_pending();
    Digest purpose = 0;
    Lineage lineage;
    for (const BucketEntry* p = entries.get(); p != nullptr; p = p->next.get()) {
      purpose = mix(purpose, purpose_of(*p->leaf));
      message->rank().log().merge(lineage, p->leaf->gradient_lineage);
    }
    const OpScope scope(message->rank(), std::move(lineage));
    const Overlap overlap = most_bytes >= overlap_bytes && !is_finishing_ ? Overlap::with_compute : Overlap::none;
    work_ = AsyncWork(*message, sums_.request(message->mesh, layout, purpose), nullptr, overlap, site);
    arriving_ = std::move(entries);
    if (overlap == Overlap::none) wait_pending();
  }

  // Completes every gradient, but those that wait for the end of an accumulation.
  void finish(bool with_waiting) {
    is_finishing_ = true;
    while (with_waiting && waiting_) {
      const Ref<BucketEntry> first = std::move(waiting_);
      waiting_ = std::move(first->next);
      first->leaf->is_waiting = false;
      finalize(*first->leaf);
    }
    for (wait_pending(); buckets_; wait_pending()) close(buckets_);
    is_finishing_ = false;
  }

  // After a failure.
  void abandon() noexcept {
    for (; waiting_; waiting_ = Ref<BucketEntry>(waiting_->next)) invalidate_grad(*waiting_->leaf);
    for (; arriving_; arriving_ = Ref<BucketEntry>(arriving_->next)) invalidate_grad(*arriving_->leaf);
    for (; buckets_; buckets_ = Ref<Bucket>(buckets_->next)) {
      for (const BucketEntry* p = buckets_->entries.get(); p != nullptr; p = p->next.get()) invalidate_grad(*p->leaf);
    }
    work_ = {};
    is_finishing_ = false;
  }

 private:
  // Large enough to hide a collective's latency, and small enough to start early.
  static constexpr Index bucket_bytes = Index{8} << 20U;
  static constexpr Index small_bytes = Index{64} << 10U;
  // Below this, handing a transfer over costs more than waiting for it.
  static constexpr Index overlap_bytes = Index{256} << 10U;

  // Terms that one all-reduce will sum.
  struct Bucket : Counted {
    Ref<BucketEntry> entries;
    Index most_bytes = 0;
    Ref<Bucket> next;
  };

  static bool needs_others(const GradNode& leaf) {
    const Term* term = leaf.terms.get();
    while (term != nullptr && !communicates(term->value->layout, leaf.layout)) term = term->next.get();
    return term != nullptr;
  }

  static CallSite site_of(const GradNode& leaf) {
    return {"backward, in which all ranks must use the same parameters, for the tensor tracked", leaf.site.where};
  }

  static Mask summed_axes(const TensorImpl& term) { return partial_axes(without_trivial_axes(term.layout)); }

  void send_alone(GradNode& leaf, const Array& term) {
    Ref<BucketEntry> all(new BucketEntry(leaf, {}, {}));
    all->layout = leaf.layout;
    send(term, leaf.layout, std::move(all), largest_bytes(term->layout), site_of(leaf));
  }

  void gather(GradNode& leaf, Array term) {
    Ref<Bucket>* link = &buckets_;
    for (; *link; link = &(*link)->next) {
      const TensorImpl& other = *(*link)->entries->value;
      const bool is_alike = &other.mesh == &term->mesh && other.layout.dtype == term->layout.dtype;
      if (is_alike && summed_axes(other) == summed_axes(*term)) break;
    }
    if (!*link) *link = Ref<Bucket>(new Bucket);
    Bucket& bucket = **link;
    bucket.most_bytes += largest_bytes(term->layout);
    bucket.entries = Ref<BucketEntry>(new BucketEntry(leaf, std::move(term), std::move(bucket.entries)));
    if (bucket.most_bytes >= bucket_bytes) close(*link);
  }

  void close(Ref<Bucket>& link) {
    const Ref<Bucket> bucket = std::move(link);
    link = std::move(bucket->next);
    BucketEntry& first = *bucket->entries;
    if (!first.next) return send_alone(*first.leaf, first.value);
    Index count = 0;
    for (BucketEntry* p = &first; p != nullptr; p = p->next.get()) {
      p->offset = std::exchange(count, count + p->value->box.count);
      p->layout = p->leaf->layout;
    }
    const DeviceMesh& mesh = first.leaf->mesh;
    const CallSite site = site_of(*first.leaf);
    const Layout sum = with_shape(mesh.grid().layout, first.layout.dtype, {1, {count}});
    const Array message = allocate(mesh, summed_on(sum, summed_axes(*first.value)), site);
    for (BucketEntry* p = &first; p != nullptr; p = p->next.get()) {
      const Array term = std::move(p->value);
      copy(*term, *alias(*message, mesh, term->layout, term->box, p->offset), dense_copy(term->box.count));
    }
    send(message, sum, std::move(bucket->entries), bucket->most_bytes, site);
  }

  const Sums& sums_;
  Ref<Bucket> buckets_;
  AsyncWork work_;
  Ref<BucketEntry> arriving_;
  Ref<BucketEntry> waiting_;
  bool is_finishing_ = false;
};

}  // namespace typeshard::detail::autograd
