// The placement rules of attention.
#pragma once

#include <cstdint>

#include "typeshard/sharding/rules.hpp"

namespace typeshard::detail {

// The dimensions of q. Keys and values lack the group.
namespace attention_dim {
inline constexpr int batch = 0, tokens = 1, heads = 2, group = 3, features = 4;
}

enum class Tokens : std::uint8_t { whole, may_be_split };

namespace rules {

constexpr Status check_positions(const Layout& positions) {
  if (!is_one_of(positions.dtype, kinds::integer)) return refuse_floating(positions.dtype);
  return positions.dims == 1 ? Status{} : refuse_dims(positions, 1);
}

constexpr Status check_attention(const Layout& q, const Layout& k, const Layout& v, Tokens tokens) {
  int dims = 5;
  for (const Layout* x : {&q, &k, &v}) {
    if (x->dims != dims) return {rule::attention_dims, {{Label::dimensions, x->dims}, {Label::expected, dims}}};
    if (!is_floating(x->dtype)) return refuse_integer(x->dtype);
    if (x->dtype != q.dtype) return refuse_elements(q.dtype, x->dtype);
    const Mask axes = axes_splitting(*x, bit(attention_dim::tokens));
    if (axes != 0 && tokens == Tokens::whole) return refuse_placement(rule::split_tokens, *x, first_of(axes));
    dims = 4;
  }
  return {};
}

// Labels 0 to 4 are q's dimensions, and 5 is the values' length.
constexpr Pattern attention_pattern(const Layout& q, const Layout& k, const Layout& v, Tokens tokens) {
  Pattern pattern;
  pattern.dtype = q.dtype;
  pattern.add(q, Role::opaque, 0);
  pattern.add(k, Role::opaque, 0).label[3] = 4;
  pattern.add(v, Role::opaque, 0).label[3] = 5;
  pattern.whole = bit(4) | bit(5) | (tokens == Tokens::whole ? bit(attention_dim::tokens) : 0);
  pattern.keep(0, 4);
  pattern.keep(5, 6);
  return pattern;
}

// Any operand after v may be absent. Without positions, the keys and values may be more or fewer than the queries.
constexpr InferResult attention(const Layout& q, Layout k, Layout v, const Layout* positions, OperandLayout bias,
                                const Layout* sinks, Tokens tokens) {
  constexpr int t = attention_dim::tokens;
  if (const Status status = check_attention(q, k, v, tokens); !status.ok()) return status;
  const Index keys = k.extent[t] != dyn ? k.extent[t] : v.extent[t];
  const auto count_keys = [keys](const Layout& x, int d) {
    if (keys == dyn || x.extent[d] == dyn || x.extent[d] == keys) return Status{};
    return Status{rule::different_extents,
                  {{Label::dimension, d}, {Label::extent, x.extent[d]}, {Label::other_extent, keys}}};
  };
  if (const Status status = count_keys(v, t); !status.ok()) return status;
  if (positions == nullptr) k.extent[t] = v.extent[t] = q.extent[t];
  Pattern pattern = attention_pattern(q, k, v, tokens);
  if (positions != nullptr) {
    if (const Status status = check_positions(*positions); !status.ok()) return status;
    pattern.add(*positions, Role::opaque, t);
  }
  for (const Layout* term : {bias.layout, sinks}) {
    if (term != nullptr && !mixes(q.dtype, term->dtype)) return refuse_elements(q.dtype, term->dtype);
  }
  if (const Layout* b = bias.layout) {
    if (b->dims < 1 || b->dims == 2 || b->dims > 5) return refuse_dims(*b, 5);
    if (const Status status = count_keys(*b, b->dims - 1); !status.ok()) return status;
    pattern.add(*b, Role::opaque, 5 - b->dims, bias.units).label[b->dims - 1] = 6;
    pattern.whole |= bit(6);
  }
  if (sinks != nullptr) {
    if (sinks->dims != 2) return refuse_dims(*sinks, 2);
    pattern.add(*sinks, Role::opaque, attention_dim::heads);
  }
  return Aligned(pattern).outcome;
}

// The cache is [batch, capacity, kv_heads, head_dim]. It is written, so unlike an operand it cannot be sliced to fit.
constexpr Aligned cached_attention(const Layout& q, const Layout& k, const Layout& v, const Layout& cache) {
  if (const Status status = check_attention(q, k, v, Tokens::whole); !status.ok()) return status;
  if (!mixes(q.dtype, cache.dtype)) return refuse_elements(q.dtype, cache.dtype);
  Pattern pattern = attention_pattern(q, k, v, Tokens::whole);
  Operand& stored = pattern.add(cache, Role::opaque, 0);
  stored.label[attention_dim::tokens] = 6;
  stored.label[3] = 4;
  pattern.whole |= bit(6);
  const Aligned aligned(pattern);
  if (!aligned.outcome.ok()) return aligned;
  const Layout needed = fitted_layout(aligned.pattern, aligned.agreed, 3);
  for (int a = 0; a < cache.axes; ++a) {
    if (needed.placement[a] != cache.placement[a]) return refuse_placements(rule::cache_placement, cache, needed, a);
  }
  return aligned;
}

}  // namespace rules
}  // namespace typeshard::detail
