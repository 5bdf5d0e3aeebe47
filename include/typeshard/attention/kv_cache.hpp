// The cache that lets a model decode one token after another.
#pragma once

#include <vector>

#include "typeshard/attention/problem.hpp"
#include "typeshard/runtime/data.hpp"

namespace typeshard {
namespace detail {

// The arrays' layouts are [batch, capacity, kv_heads, length], as the rule wants them, but each piece is stored
// head-major, so that decoding reads memory in order. They are uninitialised past `length`, and never reach a user.
struct CacheStorage {
  Array keys, values;
  Index length = 0;

  // The lineage of the tokens from `first` on, and of all before them.
  struct Appended {
    Index first;
    Lineage lineage;
  };
  std::vector<Appended> appended{};
};

template <class K>
Heads<K> cached_heads(const TensorImpl& x, Index first_token) {
  const Index* extent = x.box.extent;
  const Index head_stride = extent[attention_dim::tokens] * extent[3];
  return {x.as<K>() + first_token * extent[3], extent[attention_dim::heads] * head_stride, extent[3], head_stride};
}

inline constexpr const char* no_gradient_through_cache =
    "gradients do not flow through a KV cache; decode under NoGrad, or train without the cache";

inline void require_value_dim(const TensorImpl& v, Index stored, const CallSite& site) {
  if (v.layout.extent[3] == stored) return;
  require({rule::different_extents,
           {{Label::dimension, 3}, {Label::extent, v.layout.extent[3]}, {Label::other_extent, stored}}},
          v.mesh, site);
}

inline void require_capacity(const TensorImpl& v, const CacheStorage& cache, const CallSite& site) {
  const Layout& stored = cache.values->layout;
  require_value_dim(v, stored.extent[3], site);
  const Index added = v.layout.extent[attention_dim::tokens];
  const Index capacity = stored.extent[attention_dim::tokens];
  if (added > capacity - cache.length) {
    fail_on(v.rank().index(), site, "typeshard: the KV cache is full; make it with a larger capacity, or truncate it",
            join({"it holds ", cache.length, " of ", capacity, " tokens, and was given ", added, " more"}));
  }
}

template <Device D, Floating K, Floating T>
void append_tokens(const TensorImpl& x, const TensorImpl& cache, Index first) {
  if (x.box.count == 0) return;
  const Index* extent = x.box.extent;
  copy_heads(D{}, x.rank().queue(), HeadCounts{extent[0], extent[1], extent[2], extent[3]},
             cached_heads<K>(cache, first), dense_heads<const T>(x));
}

// The cache is no operand: it is written, and its replicas differ where it is uninitialised. A call that throws leaves
// its length as it was.
template <Floating K>
struct CachedAttentionOp {
  static constexpr const char* name = "attention";
  static constexpr OpTraits traits{.takes_any_split = true};

  CacheStorage* cache;
  AttentionOptions options;

  Aligned rule(const Layout& q, const Layout& k, const Layout& v) const {
    return rules::cached_attention(q, k, v, cache->keys->layout);
  }
  Digest digest(const OpCall& /*call*/) const { return mix_index(digest_of(options), cache->length); }

  template <Device D, Floating T>
  void forward(const Context<D>& ctx, Out<T> y, In<T> q, In<T> k, In<T> v) const {
    require_options(options, ctx->mesh, ctx->site);
    require_capacity(*v, *cache, ctx->site);
    ctx.require(!ctx->call->is_recorded(), no_gradient_through_cache);
    if (OpScope* scope = OpScope::of_user(ctx->rank())) {
      while (!cache->appended.empty() && cache->appended.back().first >= cache->length) cache->appended.pop_back();
      if (!cache->appended.empty()) scope->add_lineage(cache->appended.back().lineage);
      cache->appended.push_back({cache->length, scope->lineage()});
    }
    append_tokens<D, K, T>(*k, *cache->keys, cache->length);
    append_tokens<D, K, T>(*v, *cache->values, cache->length);
    const Index length = cache->length + q.global_extent(attention_dim::tokens);
    if (y.numel() > 0) {
      const Index first = options.window_left < 0 ? 0 : max(cache->length - options.window_left, 0);
      const Attention<T, K> problem{
          AttentionProblem{*q, length, options, {}}.sizes({first, length - first}, v.extent(3)), q.data(),
          cached_heads<const K>(*cache->keys, first), cached_heads<const K>(*cache->values, first)};
      attention_forward(D{}, ctx->rank(), problem, AttentionOutput<T>{y.data(), nullptr, nullptr, false}, ctx->site);
    }
    cache->length = length;
  }
};

// Once it is known to lie on q's mesh.
[[gnu::noinline]] inline CacheStorage* checked_cache(CacheStorage& cache, const Array& q, const CallSite& site) {
  const DeviceMesh& mesh = described(q, site).mesh;
  if (&usable(cache.keys, site).mesh != &mesh) refuse_meshes(mesh, cache.keys->mesh, site);
  return &cache;
}

}  // namespace detail

namespace op {

/// q, k, v, the cache's `keys_type`.
struct cached_attention {
  static constexpr Aligned rule(const Layout& q, const Layout& k, const Layout& v, const Layout& keys) {
    return rules::cached_attention(q, k, v, keys);
  }
};

}  // namespace op

/// One layer's keys and values of the tokens so far. `P...` are the placements of the keys, [batch, tokens, kv_heads,
/// head_dim], with the tokens and head_dim whole. `T` may be a 16-bit type under `float` queries. It can be moved, and
/// not copied.
template <detail::Floating T, detail::AnyMesh M, class... P>
class KvCache {
 public:
  using keys_type = TensorOn<T, Shape<dyn, dyn, dyn, dyn>, M, P...>;

  /// An empty handle. Using it throws.
  KvCache() = default;
  KvCache(KvCache&&) noexcept = default;
  KvCache& operator=(KvCache&&) noexcept = default;

  /// `shape` is [batch, capacity, kv_heads, head_dim]. Values are as long as keys, unless `value_dim` is given. No
  /// communication.
  KvCache(const M& mesh, const typename keys_type::shape_type& shape, Index value_dim = dyn,
          detail::SourceLocation where = {}) {
    if constexpr (!detail::Traits<keys_type>::is_refused) {
      const Index* extent = extents_of(shape).at;
      const Shape<dyn, dyn, dyn, dyn> values{extent[0], extent[1], extent[2], value_dim == dyn ? extent[3] : value_dim};
      storage_.keys = allocate(mesh, extents_of(shape), where);
      storage_.values = allocate(mesh, extents_of(values), where);
    }
  }

  /// The tokens that it holds, which is the position of the next.
  Index length() const { return storage_.length; }
  Index capacity() const { return storage_.values ? storage_.values->layout.extent[detail::attention_dim::tokens] : 0; }

  /// Keeps only the first `tokens`; 0 starts a new sequence.
  void truncate(Index tokens, detail::SourceLocation where = {}) {
    if (tokens < 0 || tokens > length()) {
      detail::fail({"truncate", where}, {"a KV cache of ", length(), " tokens cannot be cut to ", tokens});
    }
    storage_.length = tokens;
  }

 private:
  friend detail::CacheStorage& storage_of(KvCache& cache) { return cache.storage_; }

  static detail::Array allocate(const M& mesh, const detail::Extents& shape, detail::SourceLocation where) {
    const detail::CallSite site{"KvCache", where};
    const detail::TensorSpec spec{device_mesh_of(mesh), detail::dtype_of<T>, shape,
                                  detail::packed<detail::Traits<keys_type>>};
    return detail::allocate(spec.mesh, checked_layout(spec, site), site);
  }

  detail::CacheStorage storage_;
};

/// Appends k and v to the cache, and attends from q, whose tokens those are, to all that it then holds: for a prompt,
/// part of one, or a single token. Throws if they do not fit. Has no gradient. No communication.
template <detail::AnyTensor Q, detail::AnyTensor K, detail::AnyTensor V, class T, class M, class... P>
auto attention(const Q& q, const K& k, const V& v, KvCache<T, M, P...>& cache, const AttentionOptions& options = {},
               detail::SourceLocation where = {}) {
  using Inferred = detail::Infer<op::cached_attention, Q, K, V, typename KvCache<T, M, P...>::keys_type>;
  detail::CacheStorage* storage = detail::checked_cache(storage_of(cache), array_of(q), {"attention", where});
  return detail::call_op<Inferred>(where, detail::CachedAttentionOp<T>{storage, options}, q, k, v);
}

}  // namespace typeshard
