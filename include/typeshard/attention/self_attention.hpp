// Tensor-parallel self-attention with grouped query heads, on any number of ranks.
#pragma once

#include <concepts>
#include <type_traits>
#include <utility>

#include "typeshard/attention/attention.hpp"
#include "typeshard/attention/heads.hpp"
#include "typeshard/attention/paged_cache.hpp"
#include "typeshard/attention/projections.hpp"
#include "typeshard/attention/rope.hpp"
#include "typeshard/nn/mlp.hpp"
#include "typeshard/nn/norm.hpp"

namespace typeshard {

/// What a `SelfAttention` is built from. Sizes are global, and need not divide by the number of ranks.
struct SelfAttentionOptions {
  Index hidden = 0;
  Index heads = 0;
  /// Divides `heads`; 0 means as many.
  Index kv_heads = 0;
  /// 0 means hidden / heads.
  Index head_dim = 0;
  bool qkv_bias = false;
  bool output_bias = false;
  /// An RMS norm on each query and key head, before any rotation.
  bool head_norms = false;
  double norm_eps = 1e-6;
  AttentionOptions scores{};
};

/// In place of a `RopeRotation`, for a model whose positions are in its input.
struct NoRotation {};

namespace detail {

template <class R>
concept AnyRotation = std::same_as<R, NoRotation> || std::same_as<R, RopeRotation<decltype(R::table)>>;

template <class C>
concept MaskOrCache = AnyMask<std::remove_cvref_t<C>> || requires(C& cache) { cache.truncate(0); } ||
                      requires(C& paged) { paged.storage->table; };

struct InOrder {};

template <AnyWeight Weight, AnyTensor Bias>
struct Projection {
  Weight weight;
  /// May be an empty handle.
  Bias bias;

  void parameters(auto& list) const {
    list.add("weight", weight);
    list.add("bias", bias);
  }
};

TYPESHARD_COLD inline SelfAttentionOptions with_defaults(SelfAttentionOptions o, Index hidden, const CallSite& site) {
  if (o.hidden == 0 && hidden != dyn) o.hidden = hidden;
  if (o.kv_heads == 0) o.kv_heads = o.heads;
  if (o.head_dim == 0 && o.heads > 0 && o.hidden % o.heads == 0) o.head_dim = o.hidden / o.heads;
  if (o.hidden < 1 || o.heads < 1 || o.kv_heads < 1 || o.head_dim < 1 || o.heads % o.kv_heads != 0) {
    fail(site, {"an attention layer's sizes are 1 or more, and its KV heads divide its heads; given hidden ", o.hidden,
                ", heads ", o.heads, ", kv_heads ", o.kv_heads, ", head_dim ", o.head_dim});
  }
  checked_extent(hidden, o.hidden, site);
  return o;
}

}  // namespace detail

namespace op {

/// Input, and a column-parallel weight of the layer's features.
template <class A>
struct self_attention {
  template <AnyTensor X, AnyTensor Weight>
  static constexpr InferResult infer() {
    const InferResult outcome = Infer<column_parallel<A>, X, Weight>::outcome;
    const Layout& x = Traits<X>::declared;
    if (!outcome.ok()) return outcome;
    if (x.dims != 3) return Status{rule::self_attention_input, {{Label::dimensions, x.dims}}};
    const Mask not_replicated = partial_axes(x) | axes_splitting(x, bit(2));
    return not_replicated == 0 ? outcome : refuse_placement(rule::self_attention_input, x, first_of(not_replicated));
  }
};

}  // namespace op

/// x [batch, tokens, Hidden] attends to itself, with the heads split along axis `A`. The output has the input's
/// placements: Replicate on `A` costs one all-reduce, and split along the batch or the tokens one all-gather and one
/// reduce-scatter. The parameters lie on a view of the mesh that has `kv_axis` and `group_axis` in place of `A`, sized
/// to balance the heads; their shapes are the same on any mesh. `N` is the type of the head norms' weights.
template <detail::FloatingLayerElement T, Index Hidden, detail::AnyMesh M, detail::AnyAxis A,
          detail::Floating N = detail::BiasElement<T>>
class SelfAttention {
  using Checked = decltype(detail::Reason<detail::Infer<op::axes<A>, M>>::raise());
  using Heads = detail::HeadView<M, static_cast<int>(detail::max(detail::MeshTraits<M>::template index_of<A>(), 0))>;

 public:
  using view_type = typename Heads::type;

 private:
  template <class S, int KvDim>
  using ByKvHead = TensorOn<detail::BiasElement<T>, S, view_type, On<kv_axis, Shard<KvDim>>>;
  template <class S, int KvDim>
  using ByHead =
      TensorOn<detail::BiasElement<T>, S, view_type, On<kv_axis, Shard<KvDim>>, On<group_axis, Shard<KvDim + 1>>>;
  template <class W, class Bias>
  using Projection = detail::Projection<detail::WeightLike<T, W>, Bias>;

 public:
  using query_type = Projection<ByHead<Shape<dyn, dyn, dyn, Hidden>, 0>, ByHead<Shape<dyn, dyn, dyn>, 0>>;
  using key_type = Projection<ByKvHead<Shape<dyn, dyn, Hidden>, 0>, ByKvHead<Shape<dyn, dyn>, 0>>;
  using output_type =
      Projection<ByHead<Shape<Hidden, dyn, dyn, dyn>, 1>, TensorOn<detail::BiasElement<T>, Shape<Hidden>, view_type>>;
  /// Of elements `K`, with the batch split as `Batch...` says, such as `On<dp, Shard<0>>`.
  template <detail::Floating K, class... Batch>
  using cache_type = KvCache<K, view_type, On<kv_axis, Shard<2>>, Batch...>;
  template <detail::Floating K>
  using paged_cache_type = PagedKvCache<K, view_type, On<kv_axis, Shard<2>>>;

  /// [kv_heads, group, head_dim, Hidden]
  query_type query;
  /// [kv_heads, head_dim, Hidden]
  key_type key, value;
  /// [Hidden, kv_heads, group, head_dim]
  output_type output;
  /// Hold empty handles without `head_norms`.
  RmsNorm<N, dyn, view_type> query_norm, key_norm;

  /// Weights of zeros, to be loaded. No communication.
  SelfAttention(const M& mesh, const SelfAttentionOptions& options, detail::SourceLocation where = {})
      : options_(detail::with_defaults(options, Hidden, {name, where})),
        mesh_(mesh),
        view_(
            Heads::of(mesh, options_.kv_heads, options_.heads / options_.kv_heads, options_.head_dim, {name, where})) {
    const Index kv = options_.kv_heads, group = options_.heads / kv, dim = options_.head_dim, hidden = options_.hidden;
    allocate_fused(query.weight, key.weight, value.weight, {4, {kv, group, dim, hidden}}, {3, {kv, dim, hidden}},
                   where);
    if (options.qkv_bias)
      allocate_fused(query.bias, key.bias, value.bias, {3, {kv, group, dim}}, {2, {kv, dim}}, where);
    output.weight = detail::zeros_of<decltype(output.weight)>(view_, {4, {hidden, kv, group, dim}}, where, 3);
    if (options.output_bias) output.bias = detail::zeros_of<decltype(output.bias)>(view_, {1, {hidden}}, where);
    if (!options.head_norms) return;
    query_norm = {view_, Shape<dyn>{dim}, options.norm_eps, where};
    key_norm = {view_, Shape<dyn>{dim}, options.norm_eps, where};
  }

  /// Xavier-normal weights, the same on any mesh, and biases of zeros.
  SelfAttention(const M& mesh, const SelfAttentionOptions& options, Key seed, detail::SourceLocation where = {})
      : SelfAttention(mesh, options, where) {
    initialize(query.weight, seed.fold(0), where);
    initialize(key.weight, seed.fold(1), where);
    initialize(value.weight, seed.fold(2), where);
    initialize(output.weight, seed.fold(3), where);
  }

  void parameters(auto& list) const {
    list.add("query", query);
    list.add("key", key);
    list.add("value", value);
    list.add("output", output);
    list.add("query_norm", query_norm);
    list.add("key_norm", key_norm);
  }

  const view_type& view() const { return view_; }

  /// Whether Q, K and V are one product. They are three once their weights have been assigned or `fully_shard`ed.
  bool is_fused() const {
    return static_cast<bool>(detail::flat_view(array_of(query.weight), array_of(key.weight), array_of(value.weight)));
  }

  /// A cache for `capacity` tokens of this rank's KV heads.
  template <detail::Floating K, class... Batch>
  cache_type<K, Batch...> make_cache(Index batch, Index capacity, detail::SourceLocation where = {}) const {
    return {view_, Shape<dyn, dyn, dyn, dyn>{batch, capacity, options_.kv_heads, options_.head_dim}, dyn, where};
  }

  /// A paged cache for layers of these sizes. Its window is this layer's, unless `options` gives one.
  template <detail::Floating K>
  paged_cache_type<K> make_paged_cache(PagedCacheOptions options = {}, detail::SourceLocation where = {}) const {
    if (options.window_left == -1) options.window_left = options_.scores.window_left;
    return {view_, Shape<dyn, dyn>{options_.kv_heads, options_.head_dim}, options, where};
  }

  /// The tokens are in order, and no other axis splits them.
  template <detail::AnyTensor X, detail::AnyRotation R = NoRotation>
  auto operator()(const X& x, const R& rotation = {}, detail::SourceLocation where = {}) const {
    return (*this)(x, rotation, detail::InOrder{}, where);
  }

  /// With an `AttentionMask` this is `ring_attention`, so other axes may split the tokens; its bias and sinks lie on
  /// `view()`. With a cache from `make_cache` the tokens follow those in it. The rotation lies on mesh `M`.
  template <detail::AnyTensor X, detail::AnyRotation R, class Keys>
    requires detail::MaskOrCache<Keys> || std::same_as<Keys, detail::InOrder>
  auto operator()(const X& x, const R& rotation, Keys&& keys, detail::SourceLocation where = {}) const {
    const auto heads = [&](const auto& whole, detail::LayerOverlap& overlap) {
      return attend(whole, rotation, keys, overlap, where);
    };
    return around(x, heads, where);
  }

  /// The keys and values come from `memory` [batch, keys, Hidden], which is gathered if `A` splits it. The mask
  /// describes `memory`.
  template <detail::AnyTensor X, detail::AnyTensor Memory, detail::AnyMask Keys>
  auto cross_attention(const X& x, const Memory& memory, const Keys& mask, detail::SourceLocation where = {}) const {
    detail::Reason<Checks<Memory>>::raise();
    if (options_.scores.causal) {
      detail::fail({"cross_attention", where},
                   {"cross-attention is not causal; build the layer with .scores = {.causal = false}"});
    }
    detail::LayerOverlap other;
    const auto source = enter(other.gather<A>(on_own_mesh(memory, where), where), where);
    auto k = project(key, source, other, where);
    const auto v = project(value, source, other, where);
    if (key_norm.weight.has_value()) k = key_norm(k, where);
    const auto heads = [&](const auto& whole, detail::LayerOverlap& overlap) {
      auto q = project(query, whole, overlap, where);
      if (query_norm.weight.has_value()) q = query_norm(q, where);
      return ring_attention(q, k, v, mask, options_.scores, where);
    };
    return around(x, heads, where);
  }

 private:
  static constexpr const char* name = "SelfAttention";

  template <class X>
  using Checks = detail::Infer<op::self_attention<A>, X, detail::Parameter<T, Shape<dyn, Hidden>, M, A, Shard<0>>>;

  template <int Inputs = 1, class Layer, class X>
  static auto project(const Layer& layer, const X& x, detail::LayerOverlap& overlap, detail::SourceLocation where) {
    return detail::call_op(where, detail::AffineFor<Inputs, decltype(layer.weight)>::with(&overlap), x, layer.weight,
                           layer.bias);
  }

  template <class X>
  detail::Qkv project_qkv(const X& x, detail::LayerOverlap& overlap, detail::SourceLocation where) const {
    if constexpr (Element<T>) {
      return detail::project_qkv<typename M::device_type, typename X::element_type, T>(
          array_of(x), {&array_of(query.weight), &array_of(key.weight), &array_of(value.weight)},
          {&array_of(query.bias), &array_of(key.bias), &array_of(value.bias)}, overlap, {name, where});
    } else {
      return {{array_of(project(query, x, overlap, where)), array_of(project(key, x, overlap, where)),
               array_of(project(value, x, overlap, where))}};
    }
  }

  // Gathers x for `heads(x, overlap)`, and projects and reduces what that gives.
  template <class X, class Attend>
  auto around(const X& x, const Attend& heads, detail::SourceLocation where) const {
    using Inferred = Checks<X>;
    if constexpr (Inferred::ok) {
      detail::LayerOverlap overlap;
      const auto y = heads(enter(overlap.gather<A>(on_own_mesh(x, where), where), where), overlap);
      if constexpr (detail::Traits<std::remove_const_t<decltype(y)>>::is_refused) {
        return detail::RefusedTensor<typename X::element_type, M>();
      } else {
        const auto terms = [&] { return Heads::leave(project<3>(output, y, overlap, where), mesh_, {name, where}); };
        return overlap.reduce<typename detail::Canonical<X>::type>(device_mesh_of(mesh_), terms, where);
      }
    } else {
      detail::Reason<Inferred>::raise();
      return detail::RefusedTensor<typename X::element_type, M>();
    }
  }

  template <class Q, class K>
  void allocate_fused(Q& q, K& k, K& v, const detail::Extents& queries, const detail::Extents& keys,
                      detail::SourceLocation where) {
    if constexpr (detail::AnyTensor<Q>) {
      const detail::TensorSpec first = detail::spec_of<Q>(view_, queries), other = detail::spec_of<K>(view_, keys);
      detail::Qkv parts = detail::contiguous_zeros({first, other, other}, {name, where});
      q = Q(std::move(parts.at[0]));
      k = K(std::move(parts.at[1]));
      v = K(std::move(parts.at[2]));
    } else {
      q = detail::zeros_of<Q>(view_, queries, where);
      k = detail::zeros_of<K>(view_, keys, where);
      v = detail::zeros_of<K>(view_, keys, where);
    }
  }

  template <class W>
  void initialize(const W& weight, Key seed, detail::SourceLocation where) const {
    const Index fans = options_.hidden + weight.shape().size() / options_.hidden;
    const W values = detail::xavier_normal<W>(view_, extents_of(weight.shape(where)), fans, seed, where);
    if constexpr (Element<T>) redistribute_into(weight, values, where);
  }

  template <class X>
  const X& on_own_mesh(const X& x, detail::SourceLocation where) const {
    const detail::CallSite site{name, where};
    const detail::DeviceMesh& given = usable(array_of(x), site).mesh;
    if (&given != &device_mesh_of(mesh_)) refuse_meshes(given, device_mesh_of(mesh_), site);
    return x;  // NOLINT(bugprone-return-const-ref-from-parameter)
  }

  template <class X>
  auto enter(const X& x, detail::SourceLocation where) const {
    return Heads::enter(x, view_, {name, where});
  }

  template <class X, class R, class Keys>
  auto attend(const X& x, const R& rotation, Keys& keys, detail::LayerOverlap& overlap,
              detail::SourceLocation where) const {
    using Q = decltype(linear(x, query.weight));
    using K = decltype(linear(x, key.weight));
    detail::Qkv qkv = project_qkv(x, overlap, where);
    Q q(std::move(qkv.at[0]));
    K k(std::move(qkv.at[1]));
    const K v(std::move(qkv.at[2]));
    if (query_norm.weight.has_value()) q = query_norm(q, where);
    if (key_norm.weight.has_value()) k = key_norm(k, where);
    if constexpr (std::same_as<R, NoRotation>) {
      return core_attention(q, k, v, keys, where);
    } else {
      auto table = enter(redistribute<A, Replicate>(on_own_mesh(rotation.table, where), where), where);
      const RopeRotation<decltype(table)> entered{std::move(table), rotation.pairs, rotation.rotary_dim};
      return core_attention(rope(q, entered, where), rope(k, entered, where), v, keys, where);
    }
  }

  template <class Q, class K, class V, class Keys>
  auto core_attention(const Q& q, const K& k, const V& v, Keys& keys, detail::SourceLocation where) const {
    if constexpr (std::same_as<Keys, detail::InOrder>) {
      return attention(q, k, v, options_.scores, where);
    } else if constexpr (detail::AnyMask<std::remove_const_t<Keys>>) {
      return ring_attention(q, k, v, keys, options_.scores, where);
    } else {
      return attention(q, k, v, keys, options_.scores, where);
    }
  }

  SelfAttentionOptions options_;
  M mesh_;
  view_type view_;
};

}  // namespace typeshard
