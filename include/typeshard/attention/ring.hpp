// Ring attention: blocks of keys and values, and then their gradients, go round the context-parallel ranks.
#pragma once

#include <utility>

#include "typeshard/attention/problem.hpp"
#include "typeshard/runtime/send_recv.hpp"

namespace typeshard::detail {

// Iterates over each rank's keys and values, our own first. The next block's transfer overlaps with work on this one.
class KeyBlocks {
 public:
  KeyBlocks(Array k, Array v, const CallSite& site)
      : ring_(k->mesh, axes_splitting(k->layout, bit(attention_dim::tokens))),
        site_(site),
        k_(std::move(k)),
        v_(std::move(v)) {
    send();
  }

  const Ring& ring() const { return ring_; }
  Index hops() const { return hops_; }
  bool is_last() const { return hops_ + 1 == ring_.size(); }
  const TensorImpl& k() const { return *k_; }
  const TensorImpl& v() const { return *v_; }

  // False after the last.
  [[gnu::noinline]] bool next() {
    if (is_last()) return false;
    k_ = next_k_.wait();
    v_ = next_v_.wait();
    ++hops_;
    send();
    return true;
  }

  template <Floating T>
  Attention<T> against(const AttentionProblem& problem) const {
    const Range keys{k_->box.offset[attention_dim::tokens], k_->box.extent[attention_dim::tokens]};
    return {problem.sizes(keys, v_->box.extent[3]), problem.q.as<const T>(), dense_heads<const T>(*k_),
            dense_heads<const T>(*v_)};
  }

 private:
  void send() {
    if (is_last()) return;
    next_k_ = ring_.shift(k_, hops_, mix_text(0, "keys"), site_);
    next_v_ = ring_.shift(v_, hops_, mix_text(0, "values"), site_);
  }

  Ring ring_;
  const CallSite& site_;
  Array k_, v_;
  SendRecv next_k_, next_v_;
  Index hops_ = 0;
};

// The gradient of keys or of values. It follows each block round the ring, a hop behind, summed over the ranks.
class RingGradient {
 public:
  RingGradient(const char* name, const BackwardContext& grad) : purpose_(mix_text(0, name)), grad_(grad) {}

  void add(const KeyBlocks& blocks, Array partial) {
    if (blocks.hops() == 0) {
      own_ = std::move(partial);
    } else {
      arriving_ = blocks.ring().shift(with_arrival(std::move(partial)), blocks.hops(), purpose_, grad_.site());
    }
  }
  Array finish() { return with_arrival(std::move(own_)); }

 private:
  Array with_arrival(Array sum) {
    return arriving_.is_pending() ? grad_.sums().add(std::move(sum), arriving_.wait(), grad_.site()) : sum;
  }

  Digest purpose_;
  const BackwardContext& grad_;
  Array own_;
  SendRecv arriving_;
};

}  // namespace typeshard::detail
