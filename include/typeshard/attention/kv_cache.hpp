// The cache that lets a model decode one token after another.
#pragma once

#include <utility>

#include "typeshard/attention/cache_storage.hpp"
#include "typeshard/ops/perform.hpp"

namespace typeshard {
namespace detail {

template <>
struct Definition<op::cached_attention> : Operation<op::cached_attention> {
  static constexpr const char* name = "attention";
  static constexpr InferResult rule(const Layout& q, const Layout& k, const Layout& v, const Layout& keys,
                                    std::type_identity<compute::Cached*> /*cache*/ = {},
                                    std::type_identity<AttentionOptions> /*options*/ = {}) {
    return rules::cached_attention(q, k, v, keys).outcome;
  }
  template <class D, class T, class K>
  static Array run(const Invocation& call, const Typed<D, T>& q, const Typed<D, T>& k, const Typed<D, T>& v,
                   const Typed<D, K>& keys, compute::Cached* cache, const AttentionOptions& options) {
    return compute::cached_attention<D, T, K>({q.array, k.array, v.array}, keys.array, *cache, options, call);
  }
};

struct CacheAccess {
  template <class Cache>
  static const auto& keys(const Cache& cache) {
    return cache.keys_;
  }
  template <class Cache>
  static compute::Cached* rest(Cache& cache) {
    return &cache.rest_;
  }
};

}  // namespace detail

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
  ~KvCache() = default;

  /// `shape` is [batch, capacity, kv_heads, head_dim]. Values are as long as keys, unless `value_dim` is given. No
  /// communication.
  KvCache(const M& mesh, const typename keys_type::shape_type& shape, Index value_dim = dyn,
          detail::SourceLocation where = {}) {
    if constexpr (!detail::Traits<keys_type>::is_refused) {
      const Index* extent = extents_of(shape).at;
      const Shape<dyn, dyn, dyn, dyn> values{extent[0], extent[1], extent[2], value_dim == dyn ? extent[3] : value_dim};
      keys_ = keys_type(allocate(mesh, extents_of(shape), where));
      rest_.values = allocate(mesh, extents_of(values), where);
    }
  }

  /// The tokens that it holds, which is the position of the next.
  Index length() const { return rest_.length; }
  Index capacity() const { return rest_.values ? rest_.values->layout.extent[detail::attention_dim::tokens] : 0; }

  /// Keeps only the first `tokens`; 0 starts a new sequence.
  void truncate(Index tokens, detail::SourceLocation where = {}) {
    if (tokens < 0 || tokens > length()) {
      detail::fail({"truncate", where}, {"a KV cache of ", length(), " tokens cannot be cut to ", tokens});
    }
    rest_.length = tokens;
  }

 private:
  friend detail::CacheAccess;

  static detail::Array allocate(const M& mesh, const detail::Extents& shape, detail::SourceLocation where) {
    return detail::compute::allocate_cache(
        {device_mesh_of(mesh), detail::dtype_of<T>, shape, detail::packed<detail::Traits<keys_type>>},
        {"KvCache", where});
  }

  keys_type keys_;
  detail::compute::Cached rest_;
};

/// Appends k and v to the cache, and attends from q, whose tokens those are, to all that it then holds: for a prompt,
/// part of one, or a single token. Throws if they do not fit. Has no gradient. No communication.
template <detail::AnyTensor Q, detail::AnyTensor K, detail::AnyTensor V, class T, class M, class... P>
auto attention(const Q& q, const K& k, const V& v, KvCache<T, M, P...>& cache, const AttentionOptions& options = {},
               detail::SourceLocation where = {}) {
  return detail::perform<op::cached_attention>(where, q, k, v, detail::CacheAccess::keys(cache),
                                               detail::CacheAccess::rest(cache), options);
}

}  // namespace typeshard
