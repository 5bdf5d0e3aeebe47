// Attention with grouped query heads, over whole sequences and over ones that are split between ranks.
#pragma once

#include <concepts>
#include <vector>

#include "typeshard/attention/ring.hpp"
#include "typeshard/ops/arithmetic.hpp"

namespace typeshard {

namespace detail {

inline std::vector<Index> order_for_axis(Index tokens, const Layout& grid, int axis, SourceLocation where) {
  const Index ranks = grid.size[axis];
  if (tokens < 0 || tokens > (Index{1} << 32) || ranks < 1 || ranks > max_ranks) {
    fail({"balanced_order", where},
         {"a sequence has 0 to 2^32 tokens, on 1 to 2^20 ranks; given ", tokens, " on ", ranks});
  }
  std::vector<Index> order(to_size(tokens));
  for (Index rank = 0, front = 0, back = tokens; rank < ranks; ++rank) {
    const Range piece = piece_along(grid, axis, {0, tokens}, rank);
    // The odd token of a piece comes from each end alternately.
    const Index late = (piece.extent + rank % 2) / 2;
    const Index early = piece.extent - late;
    back -= late;
    for (Index i = 0; i < piece.extent; ++i) order[to_size(piece.offset + i)] = i < early ? front++ : back + i - early;
  }
  return order;
}

}  // namespace detail

/// Where to put the tokens of a sequence that `ranks` ranks will split, so that a causal mask leaves each the same
/// work: element i is the position of the token that belongs at index i. A rank gets as many from the start as from the
/// end: 8 tokens on 2 ranks give 0, 1, 6, 7 and 2, 3, 4, 5. One rank gets them in order.
inline std::vector<Index> balanced_order(Index tokens, Index ranks, detail::SourceLocation where = {}) {
  return detail::order_for_axis(tokens, detail::Layout{detail::DType::f32, 0, 1, {}, {ranks}}, 0, where);
}

/// The same for the pieces that axis `A` of this mesh cuts, by whatever rule `with_split` has given it. In reproducible
/// mode the tokens stay in order: their order is an input, and attention shares out heads there instead.
template <detail::AnyAxis A, detail::AnyMesh M>
auto balanced_order(Index tokens, const M& mesh, detail::SourceLocation where = {}) {
  detail::Reason<detail::Infer<op::axes<A>, M>>::raise();
  const auto axis = static_cast<int>(detail::max(detail::MeshTraits<M>::template index_of<A>(), 0));
  if (mesh.is_reproducible()) return balanced_order(tokens, 1, where);
  return detail::order_for_axis(tokens, device_mesh_of(mesh).grid().layout, axis, where);
}

namespace detail {

inline constexpr int bias_operand = 4, sinks_operand = 5;

// A bias's gradient before its sum over the sequences and KV heads, which threads share out.
inline Layout terms_of_bias(Layout q, const Layout& bias) {
  for (const int d : {attention_dim::tokens, attention_dim::group, attention_dim::features}) {
    const int own = d + bias.dims - 5;
    q.extent[d] = own >= 0 ? bias.extent[own] : 1;
    if (own < 0 || axes_splitting(bias, bit(own)) == 0) q = replicated_on(q, axes_splitting(q, bit(d)));
  }
  return q;
}

// Tokens that k and v both hold whole stay so, and need not go round a ring.
[[gnu::noinline]] inline void slice_operands(OpCall& call, const Layout& result) {
  const Mask tokens = bit(attention_dim::tokens);
  const Mask ring = axes_splitting(call.given(1)->layout, tokens) | axes_splitting(call.given(2)->layout, tokens);
  const Mask whole = axes_splitting(result, tokens | bit(attention_dim::group)) & ~ring;
  for (int k = 0; k < 3; ++k) {
    call.slice(k, with_placements(call.given(k)->layout, pack_placements(replicated_on(result, k > 0 ? whole : 0))));
  }
  // The bias and the sinks are split as the result's rows are, except where they broadcast.
  for (const int k : {bias_operand, sinks_operand}) {
    if (!call.given(k)) continue;
    const Layout& given = call.given(k)->layout;
    Layout layout = given;
    for (int a = 0; a < layout.axes; ++a) {
      const Placement& p = result.placement[a];
      const int dim = p.dim + given.dims - (k == bias_operand ? 5 : 4);
      if (!p.is_shard() || dim < 0 || given.extent[dim] != result.extent[p.dim]) continue;
      layout.placement[a] = shard(dim, p.order);
    }
    call.slice(k, layout);
  }
}

// A sink is a key that comes before all others, and whose value is zeros.
struct StartAtSinks {
  Index heads;

  template <std::floating_point V>
  TYPESHARD_KERNEL void operator()(Index row, V* lse, const V* sinks) const {
    lse[row] = sinks[row % heads];
  }
};

struct SinkGradient {
  Index heads;

  template <std::floating_point V>
  TYPESHARD_KERNEL void operator()(Index row, V* terms, const V* sinks, const V* lse, const V* delta) const {
    terms[row] = lse[row] == lowest<V> ? 0 : -math::exp(sinks[row % heads] - lse[row]) * delta[row];
  }
};

// Returns each query's log-sum-exp, if anything needs it.
template <Device D, Floating T>
[[gnu::noinline]] Array ring_forward(const Context<D>& ctx, const Array& y, const AttentionProblem& problem,
                                     const Array& sinks) {
  using V = Wide<T>;
  OpCall& call = *ctx->call;
  KeyBlocks blocks(call.operand(1), call.operand(2), call.site);
  const bool accumulates = !blocks.is_last() || sinks;
  const Index rows = product(y->box.extent, 0, attention_dim::features);
  const Array lse =
      call.is_recorded() || accumulates ? allocate_flat(call.mesh, dtype_of<V>, rows, call.site) : Array();
  const Array out_accum = Half<T> && accumulates ? allocate_flat(call.mesh, dtype_of<V>, y->box.count, call.site) : y;
  if (sinks) {
    fill_identity(*out_accum, Reduction::sum);
    ctx.for_each(StartAtSinks{sinks->box.count}, rows, ctx->template ref<V>(lse), ctx->template ref<const V>(sinks));
  }
  do {
    if (y->box.count == 0) continue;
    const AttentionOutput<T> result{blocks.is_last() ? y->as<T>() : nullptr, out_accum->as<V>(),
                                    lse ? lse->as<V>() : nullptr, blocks.hops() > 0 || sinks};
    attention_forward(D{}, call.rank(), blocks.against<T>(problem), result, call.site);
  } while (blocks.next());
  return lse;
}

// Its operands after q, k and v may be absent: the tokens' positions, the bias and the sinks.
template <Tokens Split>
struct AttentionOp {
  static constexpr OpTraits traits{.partial_gradient = PartialGradient::kept};

  AttentionOptions options;
  MaskState mask{};

  // `forward` slices the operands itself.
  static constexpr InferResult rule(const Layout& q, const Layout& k, const Layout& v,
                                    const Layout* positions = nullptr, rules::OperandLayout bias = {},
                                    const Layout* sinks = nullptr) {
    return rules::attention(q, k, v, positions, bias, sinks, Split);
  }
  Digest digest(const OpCall& /*call*/) const { return mix(digest_of(options), mask.digest()); }
  // The gradients of k and v sum over the group.
  static Mask independent_dims(const OpCall& call) {
    return bit(attention_dim::batch) | bit(attention_dim::heads) | (call.is_recorded() ? 0 : bit(attention_dim::group));
  }

  template <Device D, Floating T, Integer Id, Floating B, Floating S>
  auto forward(const Context<D>& ctx, Out<T> y, In<T> /*q*/, In<T> k, In<T> /*v*/, In<Id> positions, In<B> bias,
               In<S> sinks) const {
    OpCall& call = *ctx->call;
    const Index keys = k.global_extent(attention_dim::tokens);
    require_options(options, call.mesh, call.site);
    mask.require_fit(call.mesh, y.global_extent(attention_dim::batch), y.global_extent(attention_dim::tokens), keys,
                     call.site);
    MaskState seen = mask;
    if (positions) {
      const Array whole = move_to(*positions, {call.mesh, with_placements(positions->layout, {})}, call.site);
      seen.on_device = cast_piece<D, Index, Id>(whole, call.site);
    }
    slice_operands(call, y->layout);
    const Array wide_bias = bias ? cast_piece<D, Wide<T>, B>(call.operand(bias_operand), call.site) : Array();
    const Array wide_sinks = sinks ? cast_piece<D, Wide<T>, S>(call.operand(sinks_operand), call.site) : Array();
    const Array lse =
        ring_forward<D, T>(ctx, array_of(y), {*call.operand(0), keys, options, seen, wide_bias.get()}, wide_sinks);
    return ctx.save_for_backward(call.operand(0), call.operand(1), call.operand(2), y, lse, seen.on_device, wide_bias,
                                 wide_sinks);
  }

  template <Device D, Floating T>
  void backward(const Context<D>& ctx, In<T> dy, const Array& q, const Array& k, const Array& v, In<T> y,
                const Array& lse, const Array& lists, const Array& bias, const Array& sinks) const {
    using V = Wide<T>;
    const auto accumulator = [&](const Box& box, bool zeros) {
      Array buffer = allocate_flat(ctx->mesh, dtype_of<V>, box.count, ctx->site);
      if (zeros) fill_identity(*buffer, Reduction::sum);
      return buffer;
    };
    const auto accumulator_like = [&](const TensorImpl& x, bool zeros) {
      return alias(*accumulator(x.box, zeros), x.mesh, as_type(x.layout, dtype_of<V>), x.box);
    };
    MaskState seen = mask;
    seen.on_device = lists;
    const AttentionProblem problem{*q, k->layout.extent[attention_dim::tokens], options, seen, bias.get()};
    KeyBlocks blocks(k, v, ctx->site);
    const TensorRef<V> delta = ctx.reduce_rows(Sum{}, Times{}, y, dy);
    const Array dq = accumulator_like(*q, true);
    const bool has_d_bias = bias && ctx->grad->needs_gradient(bias_operand);
    const Layout bias_layout = has_d_bias ? terms_of_bias(q->layout, ctx->grad->layout(bias_operand)) : Layout{};
    const Box bias_terms = own_box(ctx->mesh, bias_layout);
    const Array d_bias = has_d_bias ? accumulator(bias_terms, true) : Array();
    RingGradient dk("the keys' gradient", *ctx->grad);
    RingGradient dv("the values' gradient", *ctx->grad);
    const Index rows = product(q->box.extent, 0, attention_dim::features);
    do {
      const bool is_empty = rows == 0 || blocks.v().box.count == 0;
      Array dk_block = accumulator_like(blocks.k(), is_empty);
      Array dv_block = accumulator_like(blocks.v(), is_empty);
      if (!is_empty) {
        const AttentionGradients<T> g{dy.data(),
                                      lse->as<const V>(),
                                      delta.data(),
                                      dq->as<V>(),
                                      dk_block->as<V>(),
                                      dv_block->as<V>(),
                                      d_bias ? d_bias->as<V>() + blocks.k().box.offset[attention_dim::tokens] : nullptr,
                                      row_strides(bias_terms)};
        attention_backward(D{}, ctx->rank(), blocks.against<T>(problem), g, ctx->site);
      }
      dk.add(blocks, std::move(dk_block));
      dv.add(blocks, std::move(dv_block));
    } while (blocks.next());
    ctx->grad->accumulate_piece(0, dq);
    ctx->grad->accumulate_piece(1, dk.finish());
    ctx->grad->accumulate_piece(2, dv.finish());
    if (d_bias) ctx->grad->accumulate_broadcast(bias_operand, d_bias, bias_layout);
    if (!sinks || !ctx->grad->needs_gradient(sinks_operand)) return;
    Layout sink_terms = q->layout;
    sink_terms.extent[--sink_terms.dims] = 0;
    const Array d_sinks = allocate_flat(ctx->mesh, dtype_of<V>, rows, ctx->site);
    ctx.for_each(SinkGradient{sinks->box.count}, rows, ctx->template ref<V>(d_sinks), ctx->template ref<const V>(sinks),
                 ctx->template ref<const V>(lse), delta);
    ctx->grad->accumulate_broadcast(sinks_operand, d_sinks, sink_terms);
  }
};

template <class Op, AnyTensor Q, AnyTensor K, AnyTensor V, class Positions, AnyMask M>
auto call_attention(SourceLocation where, const AttentionOptions& options, const Q& q, const K& k, const V& v,
                    const Positions& positions, const M& mask) {
  using T = std::conditional_t<Floating<typename Q::element_type>, typename Q::element_type, float>;
  return call_op(where, Op{{options, state_of(mask)}}, q, k, v, positions, tensor_in<Wide<T>>(bias_of(mask)),
                 tensor_in<Wide<T>>(sinks_of(mask)));
}

inline MaskWith<NoTerm, NoTerm> no_mask() { return {{}, {}, {}}; }

}  // namespace detail

namespace op {

/// q, k, v, and perhaps a tensor of positions. Errors also show the bias and the sinks.
struct attention : AttentionOp<Tokens::whole> {
  static constexpr const char* name = "attention";
};
struct ring_attention : AttentionOp<Tokens::may_be_split> {
  static constexpr const char* name = "ring_attention";
};

}  // namespace op

/// softmax(q k^T) v for q [batch, tokens, kv_heads, group, head_dim], k [batch, keys, kv_heads, head_dim] and
/// v [batch, keys, kv_heads, value_dim], as [batch, tokens, kv_heads, group, value_dim]. The batch, the KV heads and
/// the group may be split, and the result is split alike; k and v are Replicate where the group is split. Memory is
/// linear in the tokens. No communication.
template <detail::AnyTensor Q, detail::AnyTensor K, detail::AnyTensor V>
auto attention(const Q& q, const K& k, const V& v, const AttentionOptions& options = {},
               detail::SourceLocation where = {}) {
  return detail::call_attention<op::attention>(where, options, q, k, v, detail::Absent<Index>{}, detail::no_mask());
}

/// The same for tokens in any order, given their integer positions [tokens].
template <detail::AnyTensor Q, detail::AnyTensor K, detail::AnyTensor V, detail::AnyTensor Positions>
auto attention(const Q& q, const K& k, const V& v, const Positions& positions, const AttentionOptions& options = {},
               detail::SourceLocation where = {}) {
  return detail::call_attention<op::attention>(where, options, q, k, v, positions, detail::no_mask());
}

/// The same under an `AttentionMask`.
template <detail::AnyTensor Q, detail::AnyTensor K, detail::AnyTensor V, detail::AnyMask M>
auto attention(const Q& q, const K& k, const V& v, const M& mask, const AttentionOptions& options = {},
               detail::SourceLocation where = {}) {
  return detail::call_attention<op::attention>(where, options, q, k, v, detail::Absent<Index>{}, mask);
}

/// Like `attention`, and the tokens may be split too. Along the axes that split them, each rank receives every other's
/// keys and values once, from its neighbour, while it works on the block before. So does the backward pass, and as much
/// again for their gradients. With one rank there, it is `attention`.
template <detail::AnyTensor Q, detail::AnyTensor K, detail::AnyTensor V, detail::AnyMask M = CausalMask>
auto ring_attention(const Q& q, const K& k, const V& v, const M& mask, const AttentionOptions& options = {},
                    detail::SourceLocation where = {}) {
  return detail::call_attention<op::ring_attention>(where, options, q, k, v, detail::Absent<Index>{}, mask);
}

/// The same, given a tensor of integer positions [tokens], which is gathered if it is split.
template <detail::AnyTensor Q, detail::AnyTensor K, detail::AnyTensor V, detail::AnyTensor Positions>
auto ring_attention(const Q& q, const K& k, const V& v, const Positions& positions,
                    const AttentionOptions& options = {}, detail::SourceLocation where = {}) {
  return detail::call_attention<op::ring_attention>(where, options, q, k, v, positions, detail::no_mask());
}

}  // namespace typeshard
