// The keys and values of earlier tokens, and attention that adds to them.
#pragma once

#include <vector>

#include "typeshard/attention/ring.hpp"
#include "typeshard/runtime/data.hpp"

namespace typeshard::detail::compute {

// The arrays' layouts are [batch, capacity, kv_heads, length], as the rule wants them, but each piece lies head by
// head, so that decoding reads memory in order. They are uninitialised past `length`, and never reach a user.
struct Cached {
  Array values;
  Index length = 0;

  // How the tokens from `first` on, and all before them, were made.
  struct Appended {
    Index first;
    Lineage lineage;
  };
  std::vector<Appended> appended{};
};

template <class K>
Heads<K> cached_heads(const TensorImpl& x, Index first_token) {
  const Index* extent = x.box.extent;
  const Index head_step = extent[attention_dim::tokens] * extent[3];
  return {x.as<K>() + first_token * extent[3], extent[attention_dim::heads] * head_step, extent[3], head_step};
}

[[gnu::noinline]] inline Array allocate_cache(const TensorSpec& plan, const CallSite& site) {
  return allocate(plan.mesh, checked_layout(plan, site), site);
}

inline void require_room(const TensorImpl& v, const Cached& cache, const CallSite& site) {
  const Layout& stored = cache.values->layout;
  if (v.layout.extent[3] != stored.extent[3]) {
    require({rule::different_extents,
             {{Label::dimension, 3}, {Label::extent, v.layout.extent[3]}, {Label::other_extent, stored.extent[3]}}},
            v.mesh, site);
  }
  const Index added = v.layout.extent[attention_dim::tokens];
  const Index capacity = stored.extent[attention_dim::tokens];
  if (added > capacity - cache.length) {
    fail_on(v.rank().index(), site, "typeshard: the KV cache is full; make it with a larger capacity, or truncate it",
            join({"it holds ", cache.length, " of ", capacity, " tokens, and was given ", added, " more"}));
  }
  check_arguments(v.mesh, {argument_bits(cache.length)}, site);
}

template <Device D, Floating K, Floating T>
void append_tokens(const TensorImpl& x, const TensorImpl& cache, Index first) {
  if (x.box.count == 0) return;
  const Index* extent = x.box.extent;
  Kernels<D>::Attention::copy_heads(x.rank().queue(), HeadCounts{extent[0], extent[1], extent[2], extent[3]},
                                    cached_heads<K>(cache, first), dense_heads<const T>(x));
}

// A call that throws leaves the cache's length as it was.
template <Device D, Floating T, Floating K>
[[gnu::noinline]] Array cached_attention(const AttentionOperands& x, const Array& keys, Cached& cache,
                                         const AttentionOptions& options, const CallSite& site) {
  // Not the cache, whose replicas differ where it is uninitialised.
  const DeviceMesh& mesh = enter({&x.q, &x.k, &x.v}, site);
  if (&usable(keys, site).mesh != &mesh) refuse_meshes(mesh, keys->mesh, site);
  const Aligned aligned = rules::cached_attention(x.q->layout, x.k->layout, x.v->layout, keys->layout);
  const Accepted accepted(aligned, mesh, site);
  require_options(options, mesh, site);
  require_room(*x.v, cache, site);
  if (is_tracked(x.q) || is_tracked(x.k) || is_tracked(x.v)) {
    fail_on(mesh.rank().index(), site,
            "typeshard: gradients do not flow through a KV cache; decode under NoGrad, or train without the cache", "");
  }
  if (OpScope* scope = OpScope::of_user(mesh.rank())) {
    while (!cache.appended.empty() && cache.appended.back().first >= cache.length) cache.appended.pop_back();
    if (!cache.appended.empty()) scope->add_lineage(cache.appended.back().lineage);
    cache.appended.push_back({cache.length, scope->lineage()});
  }
  const Array q = accepted.operand(0, x.q);
  append_tokens<D, K, T>(*accepted.operand(1, x.k), *keys, cache.length);
  append_tokens<D, K, T>(*accepted.operand(2, x.v), *cache.values, cache.length);
  const Index length = cache.length + q->layout.extent[attention_dim::tokens];
  Array y = accepted.result();
  if (y->box.count > 0) {
    const Attention<T, K> problem{
        attention_sizes(q->box, length, x.v->layout.extent[3], options, {nullptr, nullptr, cache.length}, {}),
        q->as<const T>(), cached_heads<const K>(*keys, 0), cached_heads<const K>(*cache.values, 0)};
    attend<D>(mesh.rank(), problem, Attended<T>{y->as<T>(), nullptr, nullptr, false}, site);
  }
  cache.length = length;
  return y;
}

}  // namespace typeshard::detail::compute
