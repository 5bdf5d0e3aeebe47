// Attention on arrays, and its gradient. Where the tokens are split, blocks of keys and values go round a ring.
#pragma once

#include <utility>

#include "typeshard/attention/rules.hpp"
#include "typeshard/attention/token_order.hpp"
#include "typeshard/compute/elementwise.hpp"
#include "typeshard/runtime/send_recv.hpp"

namespace typeshard {

/// The last argument of `attention` and `ring_attention`.
struct AttentionOptions {
  /// What the scores are multiplied by; 0 stands for 1 / sqrt(head_dim).
  double scale = 0;
  /// Whether a query sees only the keys that are not after it.
  bool causal = true;
};

namespace detail::compute {

inline void require_options(const AttentionOptions& options, const DeviceMesh& mesh, const CallSite& site) {
  require_scale(options.scale, "attention's scale", mesh, site);
  check_arguments(mesh, {argument_bits(options.scale), argument_bits(Index{options.causal})}, site);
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

template <Device D, Floating T, Floating K>
void attend(Rank& rank, const Attention<T, K>& problem, const Attended<T>& result, const CallSite& site) {
  const Workspace workspace(rank, Kernels<D>::Attention::scratch_bytes(problem, result), site);
  Kernels<D>::Attention::attend(rank.queue(), problem, result, workspace.data());
}

// Uninitialised room for x's piece in the type of its arithmetic.
template <Floating T>
Array allocate_wide(const TensorImpl& x, const CallSite& site) {
  Layout layout = x.layout;
  layout.dtype = dtype_of<Wide<T>>;
  return allocate(x.mesh, layout, x.box, site);
}

// One number for each query of a result.
template <Floating T>
Array allocate_for_queries(const TensorImpl& y, const CallSite& site) {
  const Index* extent = y.layout.extent;
  return allocate(y.mesh, with_shape(y.layout, dtype_of<Wide<T>>, {4, {extent[0], extent[1], extent[2], extent[3]}}),
                  site);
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
template <Device D, Floating V>
class TravellingSum {
 public:
  explicit TravellingSum(const char* name) : purpose_(mix_text(0, name)) {}

  void add(const KeyBlocks& blocks, Array term, const CallSite& site) {
    if (blocks.hops() == 0) {
      own_ = std::move(term);
      return;
    }
    add_arrival(*term);
    passage_ = blocks.ring().shift(term, blocks.hops(), purpose_, site);
  }

  Array finish() {
    add_arrival(*own_);
    return std::move(own_);
  }

 private:
  void add_arrival(const TensorImpl& sum) {
    if (!passage_.is_pending()) return;
    const Array earlier = passage_.wait();
    if (sum.box.count > 0)
      Kernels<D>::Attention::add(sum.rank().queue(), sum.box.count, sum.as<V>(), earlier->as<const V>());
  }

  Digest purpose_;
  Array own_;
  SendRecv passage_;
};

// The uses that attention records.
namespace attention_use {
inline constexpr int q = 0, k = 1, v = 2, result = 3, lse = 4, positions = 5;
}

template <Device D, Floating T>
void attention_gradient(BackwardContext& pass, const TokenOrder& order, const AttentionOptions& options) {
  namespace use = attention_use;
  using V = Wide<T>;
  using Kernel = typename Kernels<D>::Attention;
  const CallSite& site = pass.site();
  const Array dy = pass.gradient();
  const Array q = pass.saved(use::q);
  const Array y = pass.saved(use::result);
  const Array lse = pass.saved(use::lse);
  KeyBlocks blocks(pass.saved(use::k), pass.saved(use::v), site);
  Rank& rank = q->rank();
  const Array delta = allocate_for_queries<T>(*y, site);
  Kernel::dot_rows(rank.queue(), delta->box.count, y->box.extent[attention_dim::features], delta->as<V>(),
                   y->as<const T>(), dy->as<const T>());
  const Array dq = allocate_wide<T>(*q, site);
  fill_identity(*dq, Reduction::sum);
  TravellingSum<D, V> dk("the keys' gradient");
  TravellingSum<D, V> dv("the values' gradient");
  do {
    Array k_term = allocate_wide<T>(blocks.k(), site);
    Array v_term = allocate_wide<T>(blocks.v(), site);
    if (y->box.count > 0 && v_term->box.count > 0) {
      const Attention<T> problem = blocks.against<T>(*q, order, options);
      const Workspace workspace(rank, Kernel::gradient_scratch_bytes(problem), site);
      const AttentionGradients<T> gradients{dy->as<const T>(), lse->as<const V>(), delta->as<const V>(),
                                            dq->as<V>(),       k_term->as<V>(),    v_term->as<V>()};
      Kernel::differentiate(rank.queue(), problem, gradients, workspace.data());
    } else {
      fill_identity(*k_term, Reduction::sum);
      fill_identity(*v_term, Reduction::sum);
    }
    dk.add(blocks, std::move(k_term), site);
    dv.add(blocks, std::move(v_term), site);
  } while (blocks.next());
  pass.give_piece(use::q, dq);
  pass.give_piece(use::k, dk.finish());
  pass.give_piece(use::v, dv.finish());
}

struct AttentionOperands {
  const Array &q, &k, &v;
};

// How keys, or values, are sliced to fit a result. Tokens that both hold whole stay so, and need not go round a ring.
inline Layout layout_for_keys(const Layout& x, const Layout& result, const AttentionOperands& given) {
  const Mask tokens = bit(attention_dim::tokens);
  const Mask ring = axes_splitting(given.k->layout, tokens) | axes_splitting(given.v->layout, tokens);
  const Mask whole = axes_splitting(result, tokens | bit(attention_dim::group)) & ~ring;
  return with_placements(x, pack_placements(replicated_on(result, whole)));
}

template <Device D, Floating T>
[[gnu::noinline]] Array accepted_attention(const Accepted& accepted, const AttentionOperands& given,
                                           const TokenOrder& order, const AttentionOptions& options,
                                           const CallSite& site) {
  using V = Wide<T>;
  const DeviceMesh& mesh = given.q->mesh;
  require_options(options, mesh, site);
  const Array q = accepted.operand(0, given.q);
  const Array k = fit(given.k, layout_for_keys(given.k->layout, accepted.layout(), given), site);
  const Array v = fit(given.v, layout_for_keys(given.v->layout, accepted.layout(), given), site);
  Array y = accepted.result();
  const bool is_recorded = is_tracked(given.q) || is_tracked(given.k) || is_tracked(given.v);

  KeyBlocks blocks(k, v, site);
  const Array lse = is_recorded || !blocks.is_last() ? allocate_for_queries<T>(*y, site) : Array();
  const Array running = Half<T> && !blocks.is_last() ? allocate_wide<T>(*y, site) : y;
  do {
    if (y->box.count == 0) continue;
    const Attended<T> result{blocks.is_last() ? y->as<T>() : nullptr, running->as<V>(), lse ? lse->as<V>() : nullptr,
                             blocks.hops() > 0};
    attend<D>(mesh.rank(), blocks.against<T>(*q, order, options), result, site);
  } while (blocks.next());

  if (!is_recorded) return y;
  const auto backward = [options, on_host = order.on_host,
                         is_listed = static_cast<bool>(order.listed)](BackwardContext& pass) {
    attention_gradient<D, T>(pass, {is_listed ? pass.saved(attention_use::positions) : Array(), on_host}, options);
  };
  recorder(mesh)->record(y,
                         {{&given.q, always, q.get()},
                          {&given.k, always, k.get()},
                          {&given.v, always, v.get()},
                          {&y, always},
                          {&lse, always},
                          {&order.listed, always}},
                         backward, site);
  return y;
}

// `mask` may be null.
template <Device D, Floating T>
[[gnu::noinline]] Array attention(const AttentionOperands& x, Tokens tokens, const TokenOrder* mask,
                                  const AttentionOptions& options, const CallSite& site) {
  const DeviceMesh& mesh = enter({&x.q, &x.k, &x.v}, site);
  const Aligned aligned = rules::attention(x.q->layout, x.k->layout, x.v->layout, tokens);
  const Accepted accepted(aligned, mesh, site);
  if (mask != nullptr) require_order(*mask, mesh, x.q->layout.extent[attention_dim::tokens], site);
  return accepted_attention<D, T>(accepted, x, mask != nullptr ? *mask : TokenOrder{}, options, site);
}

template <Device D, Floating T, Integer Id>
[[gnu::noinline]] Array attention_at(const AttentionOperands& x, Tokens tokens, const Array& positions,
                                     const AttentionOptions& options, const CallSite& site) {
  const DeviceMesh& mesh = enter({&x.q, &x.k, &x.v, &positions}, site);
  const Aligned aligned = rules::attention(x.q->layout, x.k->layout, x.v->layout, positions->layout, tokens);
  const Accepted accepted(aligned, mesh, site);
  const Array whole = move_to(*positions, {mesh, with_placements(positions->layout, {})}, site);
  return accepted_attention<D, T>(accepted, x, {convert_piece<D, Index, Id>(whole, site), {}}, options, site);
}

}  // namespace detail::compute
}  // namespace typeshard
