// Attention with grouped query heads, over whole sequences and over ones that are split between ranks.
#pragma once

#include <concepts>
#include <vector>

#include "typeshard/attention/ring.hpp"
#include "typeshard/ops/perform.hpp"

namespace typeshard {

/// Where to put the tokens of a sequence that `ranks` ranks will split, so that a causal mask leaves each the same
/// work: element i is the position of the token that belongs at index i. A rank gets as many from the start as from the
/// end: 8 tokens on 2 ranks give 0, 1, 6, 7 and 2, 3, 4, 5. One rank gets them in order.
inline std::vector<Index> balanced_order(Index tokens, Index ranks, detail::SourceLocation where = {}) {
  if (tokens < 0 || tokens > (Index{1} << 32) || ranks < 1 || ranks > detail::max_ranks) {
    detail::fail({"balanced_order", where},
                 {"a sequence has 0 to 2^32 tokens, on 1 to 2^20 ranks; given ", tokens, " on ", ranks});
  }
  std::vector<Index> order(detail::to_size(tokens));
  for (Index rank = 0, front = 0, back = tokens; rank < ranks; ++rank) {
    const detail::Range piece = detail::piece_of({0, tokens}, ranks, rank);
    // The odd token of a piece comes from each end in turn.
    const Index late = (piece.extent + rank % 2) / 2;
    const Index early = piece.extent - late;
    back -= late;
    for (Index i = 0; i < piece.extent; ++i)
      order[detail::to_size(piece.offset + i)] = i < early ? front++ : back + i - early;
  }
  return order;
}

/// The positions of a whole sequence's tokens, known to the host too, which lets a GPU skip masked tiles without being
/// waited for. Cheap to copy. No communication.
class CausalMask {
 public:
  /// An empty handle. Using it throws.
  CausalMask() = default;
  CausalMask(const detail::MeshHandle& mesh, const std::vector<Index>& positions, detail::SourceLocation where = {})
      : order_(detail::compute::order_from_host(device_mesh_of(mesh).rank(), positions.data(),
                                                static_cast<Index>(positions.size()), {"CausalMask", where})) {}

 private:
  friend const detail::compute::TokenOrder* order_of(const CausalMask& mask) { return &mask.order_; }

  detail::compute::TokenOrder order_;
};

namespace detail {

struct Masked {
  // Null for tokens in order.
  const compute::TokenOrder* order;
  AttentionOptions options;
};

template <class Op, Tokens Split>
struct AttentionDefinition : Operation<Op> {
  static constexpr InferResult rule(const Layout& q, const Layout& k, const Layout& v,
                                    std::type_identity<Masked> /*mask*/ = {}) {
    return rules::attention(q, k, v, Split).outcome;
  }
  static constexpr InferResult rule(const Layout& q, const Layout& k, const Layout& v, const Layout& positions,
                                    std::type_identity<AttentionOptions> /*options*/ = {}) {
    return rules::attention(q, k, v, positions, Split).outcome;
  }
  template <class D, class T>
  static Array run(const Invocation& call, const Typed<D, T>& q, const Typed<D, T>& k, const Typed<D, T>& v,
                   const Masked& mask) {
    return compute::attention<D, T>({q.array, k.array, v.array}, Split, mask.order, mask.options, call);
  }
  template <class D, class T, class Id>
  static Array run(const Invocation& call, const Typed<D, T>& q, const Typed<D, T>& k, const Typed<D, T>& v,
                   const Typed<D, Id>& positions, const AttentionOptions& options) {
    return compute::attention_at<D, T, Id>({q.array, k.array, v.array}, Split, positions.array, options, call);
  }
};

template <>
struct Definition<op::attention> : AttentionDefinition<op::attention, Tokens::whole> {
  static constexpr const char* name = "attention";
};

template <>
struct Definition<op::ring_attention> : AttentionDefinition<op::ring_attention, Tokens::may_be_split> {
  static constexpr const char* name = "ring_attention";
};

}  // namespace detail

/// softmax(q k^T) v for q [batch, tokens, kv_heads, group, head_dim], k [batch, tokens, kv_heads, head_dim] and
/// v [batch, tokens, kv_heads, value_dim], as [batch, tokens, kv_heads, group, value_dim]. The batch, the KV heads and
/// the group may be split, and the result is split alike; k and v are Replicate where the group is split. Memory is
/// linear in the tokens. No communication.
template <detail::AnyTensor Q, detail::AnyTensor K, detail::AnyTensor V>
auto attention(const Q& q, const K& k, const V& v, const AttentionOptions& options = {},
               detail::SourceLocation where = {}) {
  return detail::perform<op::attention>(where, q, k, v, detail::Masked{nullptr, options});
}

/// The same for tokens in any order, given their integer positions [tokens].
template <detail::AnyTensor Q, detail::AnyTensor K, detail::AnyTensor V, detail::AnyTensor Positions>
auto attention(const Q& q, const K& k, const V& v, const Positions& positions, const AttentionOptions& options = {},
               detail::SourceLocation where = {}) {
  return detail::perform<op::attention>(where, q, k, v, positions, options);
}

template <detail::AnyTensor Q, detail::AnyTensor K, detail::AnyTensor V, std::same_as<CausalMask> M>
auto attention(const Q& q, const K& k, const V& v, const M& mask, const AttentionOptions& options = {},
               detail::SourceLocation where = {}) {
  return detail::perform<op::attention>(where, q, k, v, detail::Masked{order_of(mask), options});
}

/// Like `attention`, and the tokens may be split too. Along the axes that split them, each rank receives every other's
/// keys and values once, from its neighbour, while it works on the block before. So does the backward pass, and as much
/// again for their gradients. With one rank there, it is `attention`.
template <detail::AnyTensor Q, detail::AnyTensor K, detail::AnyTensor V>
auto ring_attention(const Q& q, const K& k, const V& v, const CausalMask& mask, const AttentionOptions& options = {},
                    detail::SourceLocation where = {}) {
  return detail::perform<op::ring_attention>(where, q, k, v, detail::Masked{order_of(mask), options});
}

/// The same, given a tensor of integer positions [tokens], which is gathered if it is split.
template <detail::AnyTensor Q, detail::AnyTensor K, detail::AnyTensor V, detail::AnyTensor Positions>
auto ring_attention(const Q& q, const K& k, const V& v, const Positions& positions,
                    const AttentionOptions& options = {}, detail::SourceLocation where = {}) {
  return detail::perform<op::ring_attention>(where, q, k, v, positions, options);
}

}  // namespace typeshard
