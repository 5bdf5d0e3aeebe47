// Attention with grouped query heads, over whole sequences and over ones that are split between ranks.
#pragma once

#include <concepts>
#include <vector>

#include "typeshard/attention/ring.hpp"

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

/// The same for the pieces that axis `A` of this mesh cuts, by whatever rule `with_split` has given it.
template <detail::AnyAxis A, detail::AnyMesh M>
auto balanced_order(Index tokens, const M& mesh, detail::SourceLocation where = {}) {
  detail::Reason<detail::Infer<op::axes<A>, M>>::raise();
  const auto axis = static_cast<int>(detail::max(detail::MeshTraits<M>::template index_of<A>(), 0));
  return detail::order_for_axis(tokens, device_mesh_of(mesh).grid().layout, axis, where);
}

/// The positions of a whole sequence's tokens, known to the host too, which lets a GPU skip masked tiles without being
/// waited for. Cheap to copy. No communication.
class CausalMask {
 public:
  /// An empty handle. Using it throws.
  CausalMask() = default;
  CausalMask(const detail::MeshHandle& mesh, const std::vector<Index>& positions, detail::SourceLocation where = {})
      : order_(detail::order_from_host(device_mesh_of(mesh).rank(), positions.data(),
                                       static_cast<Index>(positions.size()), {"CausalMask", where})) {}

 private:
  friend const detail::TokenOrder& order_of(const CausalMask& mask) { return mask.order_; }

  detail::TokenOrder order_;
};

namespace detail {

// Tokens that k and v both hold whole stay so, and need not go round a ring.
[[gnu::noinline]] inline void slice_operands(OpCall& call, const Layout& result) {
  const Mask tokens = bit(attention_dim::tokens);
  const Mask ring = axes_splitting(call.given(1)->layout, tokens) | axes_splitting(call.given(2)->layout, tokens);
  const Mask whole = axes_splitting(result, tokens | bit(attention_dim::group)) & ~ring;
  for (int k = 0; k < 3; ++k) {
    call.slice(k, with_placements(call.given(k)->layout, pack_placements(replicated_on(result, k > 0 ? whole : 0))));
  }
}

// Returns each query's log-sum-exp, if anything needs it.
template <Device D, Floating T>
[[gnu::noinline]] Array ring_forward(OpCall& call, const Array& y, const TokenOrder& order,
                                     const AttentionOptions& options) {
  using V = Wide<T>;
  KeyBlocks blocks(call.operand(1), call.operand(2), call.site);
  Array lse;
  if (call.is_recorded() || !blocks.is_last()) {
    lse = allocate_flat(call.mesh, dtype_of<V>, product(y->box.extent, 0, attention_dim::features), call.site);
  }
  const Array out_accum =
      Half<T> && !blocks.is_last() ? allocate_flat(call.mesh, dtype_of<V>, y->box.count, call.site) : y;
  do {
    if (y->box.count == 0) continue;
    const AttentionOutput<T> result{blocks.is_last() ? y->as<T>() : nullptr, out_accum->as<V>(),
                                    lse ? lse->as<V>() : nullptr, blocks.hops() > 0};
    attention_forward(D{}, call.rank(), blocks.against<T>(*call.operand(0), order, options), result, call.site);
  } while (blocks.next());
  return lse;
}

// Its last operand is the tokens' positions, which may be absent.
template <Tokens Split>
struct AttentionOp {
  static constexpr OpTraits traits{.partial_gradient = PartialGradient::kept};

  AttentionOptions options;
  // Of a CausalMask, if one was given.
  TokenOrder mask{};
  bool has_mask = false;

  // `forward` slices the operands itself.
  static constexpr Aligned rule(const Layout& q, const Layout& k, const Layout& v, const Layout* positions = nullptr) {
    const Aligned aligned = rules::attention(q, k, v, positions, Split);
    return aligned.outcome.ok() ? Aligned(aligned.outcome) : aligned;
  }
  Digest digest(const OpCall& /*call*/) const {
    return digest_of_arguments(options.scale, int{options.causal}, mask.on_host ? mask.on_host->digest : 0);
  }

  template <Device D, Floating T, Integer Id>
  auto forward(const Context<D>& ctx, Out<T> y, In<T> /*q*/, In<T> /*k*/, In<T> /*v*/, In<Id> positions) const {
    OpCall& call = *ctx->call;
    require_scale(options.scale, "attention's scale", call.mesh, call.site);
    if (has_mask) require_order(mask, call.mesh, y.global_extent(attention_dim::tokens), call.site);
    TokenOrder order = mask;
    if (positions) {
      const Array whole = move_to(*positions, {call.mesh, with_placements(positions->layout, {})}, call.site);
      order.listed = cast_piece<D, Index, Id>(whole, call.site);
    }
    slice_operands(call, y->layout);
    const Array lse = ring_forward<D, T>(call, array_of(y), order, options);
    return ctx.save_for_backward(call.operand(0), call.operand(1), call.operand(2), y, lse, order.listed);
  }

  template <Device D, Floating T>
  void backward(const Context<D>& ctx, In<T> dy, const Array& q, const Array& k, const Array& v, In<T> y,
                const Array& lse, const Array& positions) const {
    using V = Wide<T>;
    const auto accumulator_like = [&](const TensorImpl& x, bool zeros) {
      Array buffer = allocate(x.mesh, as_type(x.layout, dtype_of<V>), x.box, ctx->site);
      if (zeros) fill_identity(*buffer, Reduction::sum);
      return buffer;
    };
    KeyBlocks blocks(k, v, ctx->site);
    const TensorRef<V> delta = ctx.reduce_rows(Sum{}, Times{}, y, dy);
    const Array dq = accumulator_like(*q, true);
    RingGradient dk("the keys' gradient", *ctx->grad);
    RingGradient dv("the values' gradient", *ctx->grad);
    do {
      const bool is_empty = product(q->box.extent, 0, attention_dim::features) == 0 || blocks.v().box.count == 0;
      Array dk_block = accumulator_like(blocks.k(), is_empty);
      Array dv_block = accumulator_like(blocks.v(), is_empty);
      if (!is_empty) {
        const AttentionGradients<T> g{dy.data(),   lse->as<const V>(), delta.data(),
                                      dq->as<V>(), dk_block->as<V>(),  dv_block->as<V>()};
        attention_backward(D{}, ctx->rank(), blocks.against<T>(*q, {positions, mask.on_host}, options), g, ctx->site);
      }
      dk.add(blocks, std::move(dk_block));
      dv.add(blocks, std::move(dv_block));
    } while (blocks.next());
    ctx->grad->accumulate_piece(0, dq);
    ctx->grad->accumulate_piece(1, dk.finish());
    ctx->grad->accumulate_piece(2, dv.finish());
  }
};

}  // namespace detail

namespace op {

/// q, k, v, and perhaps a tensor of positions.
struct attention : AttentionOp<Tokens::whole> {
  static constexpr const char* name = "attention";
};
struct ring_attention : AttentionOp<Tokens::may_be_split> {
  static constexpr const char* name = "ring_attention";
};

}  // namespace op

/// softmax(q k^T) v for q [batch, tokens, kv_heads, group, head_dim], k [batch, tokens, kv_heads, head_dim] and
/// v [batch, tokens, kv_heads, value_dim], as [batch, tokens, kv_heads, group, value_dim]. The batch, the KV heads and
/// the group may be split, and the result is split alike; k and v are Replicate where the group is split. Memory is
/// linear in the tokens. No communication.
template <detail::AnyTensor Q, detail::AnyTensor K, detail::AnyTensor V>
auto attention(const Q& q, const K& k, const V& v, const AttentionOptions& options = {},
               detail::SourceLocation where = {}) {
  return detail::call_op(where, op::attention{{options}}, q, k, v, detail::Absent<Index>{});
}

/// The same for tokens in any order, given their integer positions [tokens].
template <detail::AnyTensor Q, detail::AnyTensor K, detail::AnyTensor V, detail::AnyTensor Positions>
auto attention(const Q& q, const K& k, const V& v, const Positions& positions, const AttentionOptions& options = {},
               detail::SourceLocation where = {}) {
  return detail::call_op(where, op::attention{{options}}, q, k, v, positions);
}

template <detail::AnyTensor Q, detail::AnyTensor K, detail::AnyTensor V, std::same_as<CausalMask> M>
auto attention(const Q& q, const K& k, const V& v, const M& mask, const AttentionOptions& options = {},
               detail::SourceLocation where = {}) {
  return detail::call_op(where, op::attention{{options, order_of(mask), true}}, q, k, v, detail::Absent<Index>{});
}

/// Like `attention`, and the tokens may be split too. Along the axes that split them, each rank receives every other's
/// keys and values once, from its neighbour, while it works on the block before. So does the backward pass, and as much
/// again for their gradients. With one rank there, it is `attention`.
template <detail::AnyTensor Q, detail::AnyTensor K, detail::AnyTensor V>
auto ring_attention(const Q& q, const K& k, const V& v, const CausalMask& mask, const AttentionOptions& options = {},
                    detail::SourceLocation where = {}) {
  return detail::call_op(where, op::ring_attention{{options, order_of(mask), true}}, q, k, v, detail::Absent<Index>{});
}

/// The same, given a tensor of integer positions [tokens], which is gathered if it is split.
template <detail::AnyTensor Q, detail::AnyTensor K, detail::AnyTensor V, detail::AnyTensor Positions>
auto ring_attention(const Q& q, const K& k, const V& v, const Positions& positions,
                    const AttentionOptions& options = {}, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::ring_attention{{options}}, q, k, v, positions);
}

}  // namespace typeshard
