// Ring attention: blocks of keys and values, and then their gradients, go round the context-parallel ranks.
#pragma once

#include <cstddef>
#include <utility>

#include "typeshard/attention/cpu.hpp"
#include "typeshard/attention/rules.hpp"
#include "typeshard/core/fixed_array.hpp"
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

struct HostPositions : Counted {
  explicit HostPositions(Index count) : at(to_size(count)) {}

  FixedArray<Index> at;
  Digest digest = 0;
};

// The tokens' position ids. Every rank knows the whole sequence's, so they need not travel with the keys.
struct TokenOrder {
  // Empty if each token's position is its index.
  Array listed;
  // Null if only the device knows them.
  Ref<HostPositions> on_host;

  // Of the tokens from index `first` on.
  Positions from(Index first) const {
    if (!listed) return {nullptr, nullptr, first};
    return {listed->as<const Index>() + first, on_host ? on_host->at.begin() + first : nullptr};
  }
};

[[gnu::noinline]] inline TokenOrder order_from_host(Rank& rank, const Index* positions, Index count,
                                                    const CallSite& site) {
  rank.require_current(site);
  TokenOrder order{{}, Ref<HostPositions>(new HostPositions(count))};
  bool is_plain = true;
  for (Index i = 0; i < count; ++i) {
    order.on_host->at[to_size(i)] = positions[i];
    order.on_host->digest = mix_index(order.on_host->digest, positions[i]);
    is_plain = is_plain && positions[i] == i;
  }
  if (is_plain) return order;
  order.listed = allocate(rank.alone(), Layout{DType::i64, 1, 0, {count}}, site);
  rank.queue().upload(dense_copy(count), sizeof(Index), reinterpret_cast<const std::byte*>(positions),
                      order.listed->data);
  return order;
}

// For a sequence of `tokens` on this mesh.
inline void require_order(const TokenOrder& order, const DeviceMesh& mesh, Index tokens, const CallSite& site) {
  if (!order.on_host) fail_as_empty(site);
  if (order.listed && &usable(order.listed, site).rank() != &mesh.rank()) refuse_meshes(mesh, order.listed->mesh, site);
  const auto count = static_cast<Index>(order.on_host->at.size());
  if (count != tokens) {
    fail_on(mesh.rank().index(), site, "typeshard: a CausalMask has one position for each token of the whole sequence",
            join({"given ", count, ", expected ", tokens}));
  }
}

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

}  // namespace detail
}  // namespace typeshard
