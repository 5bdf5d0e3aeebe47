// Ring attention's traffic: blocks of keys and values, and then their gradients, go round the ranks that split tokens.
#pragma once

#include <utility>

#include "typeshard/attention/rules.hpp"
#include "typeshard/attention/token_order.hpp"
#include "typeshard/ops/op.hpp"
#include "typeshard/runtime/send_recv.hpp"

namespace typeshard {

/// The last argument of `attention` and `ring_attention`.
struct AttentionOptions {
  /// What the scores are multiplied by; 0 stands for 1 / sqrt(head_dim).
  double scale = 0;
  /// Whether a query sees only the keys that are not after it.
  bool causal = true;
};

namespace detail {

// Of a piece q against `keys` keys.
inline AttentionSizes attention_sizes(const Box& q, Index keys, Index value_dim, const AttentionOptions& options,
                                      const Positions& query_at, const Positions& key_at) {
  namespace dim = attention_dim;
  const Index head_dim = q.extent[dim::features];
  const double usual_scale = 1 / __builtin_sqrt(static_cast<double>(max(head_dim, 1)));
  return {.batch = q.extent[dim::batch],
          .heads = q.extent[dim::heads],
          .group = q.extent[dim::group],
          .queries = q.extent[dim::tokens],
          .keys = keys,
          .head_dim = head_dim,
          .value_dim = value_dim,
          .scale = options.scale != 0 ? options.scale : usual_scale,
          .query_at = options.causal ? query_at : Positions{nullptr, nullptr, max_elements},
          .key_at = options.causal ? key_at : Positions{}};
}

// Of a piece [batch, tokens, heads, length].
template <class T>
Heads<T> dense_heads(const TensorImpl& x) {
  const Strides steps = row_major_strides(x.box);
  return {x.as<T>(), steps.at[0], steps.at[1], steps.at[2]};
}

template <Device D, Floating T, Floating K>
void attend(Rank& rank, const Attention<T, K>& problem, const Attended<T>& result, const CallSite& site) {
  const Workspace workspace(rank, AttentionKernels<D>::scratch_bytes(problem, result), site);
  AttentionKernels<D>::attend(rank.queue(), problem, result, workspace.data());
}

// Each member's keys and values in turn, our own first. The next are on their way while these are in hand.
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
  Attention<T> against(const TensorImpl& q, const TokenOrder& order, const AttentionOptions& options) const {
    constexpr int tokens = attention_dim::tokens;
    return {attention_sizes(q.box, k_->box.extent[tokens], v_->box.extent[3], options, order.from(q.box.offset[tokens]),
                            order.from(k_->box.offset[tokens])),
            q.as<const T>(), dense_heads<const T>(*k_), dense_heads<const T>(*v_)};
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

// The gradient of keys or of values. It follows each block round the ring, a hop behind, and gains every member's term.
class RingGradient {
 public:
  RingGradient(const char* name, const BackwardContext& grad) : purpose_(mix_text(0, name)), grad_(grad) {}

  void add(const KeyBlocks& blocks, Array term) {
    if (blocks.hops() == 0) {
      own_ = std::move(term);
    } else {
      arriving_ = blocks.ring().shift(with_arrival(std::move(term)), blocks.hops(), purpose_, grad_.site());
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

}  // namespace detail
}  // namespace typeshard
