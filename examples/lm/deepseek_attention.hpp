// DeepSeek's multi-head latent attention (MLA), in which keys and values come from one short latent vector a token.
#pragma once

#include <concepts>
#include <string>
#include <type_traits>
#include <typeshard/experts.hpp>
#include <vector>

#include "parts.hpp"
#include "weights.hpp"

namespace lm {

// tp splits the heads, which need not divide evenly. The down-projections into the latents are small, and replicated.
template <class T, class A, class M, class N>
class LatentAttention {
  // T may be `Quantized`, whose biases are float.
  using B = typeshard::detail::BiasElement<T>;
  template <Index... E>
  using Bias = TensorOn<B, Shape<E...>, M>;
  template <Index... E>
  using Whole = typeshard::detail::WeightLike<T, Bias<E...>>;
  template <class U, int HeadDim>
  using ByHead = typeshard::detail::WeightOn<U, Shape<dyn, dyn, dyn>, M, tp, Shard<HeadDim>>;

 public:
  // It holds the latents, which all heads share. Attending to those rounds otherwise than training does, so in
  // reproducible mode it holds each head's keys and values instead. The other is an empty handle.
  struct Cache {
    KvCache<A, M> latents;
    KvCache<A, M, On<tp, Shard<2>>> heads;

    void truncate(Index tokens) { heads.capacity() > 0 ? heads.truncate(tokens) : latents.truncate(tokens); }
  };

  LatentAttention(const M& mesh, const Settings& model)
      : sizes_(model.latent),
        rope_dims_(model.rope.dims),
        value_dims_(model.value_dim),
        options_{.scale = model.attention_scale} {
    const Index hidden = model.hidden;
    const Index heads = model.heads;
    if (sizes_.query_rank > 0) {
      make(query_down_, mesh, Matrix{sizes_.query_rank, hidden});
      if (model.qkv_bias) make(query_bias_, mesh, Vector{sizes_.query_rank});
      query_norm_ = {mesh, Vector{sizes_.query_rank}, sizes_.norm_eps};
    }
    const Index query_inputs = sizes_.query_rank > 0 ? sizes_.query_rank : hidden;
    make(query_up_, mesh, Shape<dyn, dyn, dyn>{heads, model.head_dim, query_inputs});
    make(latent_down_, mesh, Shape<1, dyn, dyn>{sizes_.kv_rank + rope_dims_, hidden});
    if (model.qkv_bias) make(latent_bias_, mesh, Shape<1, dyn>{sizes_.kv_rank + rope_dims_});
    latent_norm_ = {mesh, Vector{sizes_.kv_rank}, sizes_.norm_eps};
    make(latent_up_, mesh, Shape<dyn, dyn, dyn>{heads, sizes_.plain_dims + value_dims_, sizes_.kv_rank});
    make(output_, mesh, Shape<dyn, dyn, dyn>{hidden, heads, value_dims_});
    if (model.output_bias) make(output_bias_, mesh, Vector{hidden});
  }

  // The result has x's placements. If tp splits the tokens, the latents are all-gathered, being shorter than x.
  template <class S, class... P>
  auto operator()(const Tensor<A, S, M, P...>& x, const auto& rotation, auto& context) const {
    const auto q = linear(
        redistribute<tp, Replicate>(query_down_.has_value() ? query_norm_(project<1>(x, query_down_, query_bias_)) : x),
        query_up_);
    const auto [q_plain, q_rope] = split<3>(q, sizes_.plain_dims);
    // [batch, tokens, 1, ...]: all the heads share these.
    const auto [raw, k_rope] =
        split<3>(redistribute<tp, Replicate>(project<1>(x, latent_down_, latent_bias_)), sizes_.kv_rank);
    const auto heads = attend(q_plain, rope(q_rope, rotation), latent_norm_(raw), rope(k_rope, rotation), context);
    return redistribute<P...>(project<2>(heads, output_, output_bias_));
  }

  template <std::same_as<A> K>
  Cache make_cache(Index batch, Index capacity) const {
    using Sizes = Shape<dyn, dyn, dyn, dyn>;
    const M mesh = output_.mesh();
    if (!mesh.is_reproducible())
      return {{mesh, Sizes{batch, capacity, 1, sizes_.kv_rank + rope_dims_}, sizes_.kv_rank}, {}};
    return {{},
            {mesh, Sizes{batch, capacity, output_.shape().to_array()[1], sizes_.plain_dims + rope_dims_}, value_dims_}};
  }

  void parameters(auto& list) const {
    list.add("query_down.weight", query_down_);
    list.add("query_down.bias", query_bias_);
    list.add("query_norm", query_norm_);
    list.add("query_up.weight", query_up_);
    list.add("latent_down.weight", latent_down_);
    list.add("latent_down.bias", latent_bias_);
    list.add("latent_norm", latent_norm_);
    list.add("latent_up.weight", latent_up_);
    list.add("output.weight", output_);
    list.add("output.bias", output_bias_);
  }

  void stored(auto& file) const {
    const bool is_ranked = query_down_.has_value();
    if (is_ranked) file.linear("self_attn.q_a_proj", query_down_, query_bias_);
    file.tensor("self_attn.q_a_layernorm.weight", query_norm_.weight);
    file.linear(is_ranked ? "self_attn.q_b_proj" : "self_attn.q_proj", query_up_, Bias<dyn, dyn>{});
    file.linear("self_attn.kv_a_proj_with_mqa", latent_down_, latent_bias_);
    file.tensor("self_attn.kv_a_layernorm.weight", latent_norm_.weight);
    if constexpr (Element<T>) {
      file.linear("self_attn.kv_b_proj", latent_up_, Bias<dyn, dyn>{});
    } else {
      ByHead<T, 0> quantized;
      make(quantized, latent_up_.mesh(), latent_up_.shape());
      file.linear("self_attn.kv_b_proj", quantized, Bias<dyn, dyn>{});
      latent_up_ = dequantize<A>(quantized);
    }
    file.linear("self_attn.o_proj", output_, output_bias_);
  }

 private:
  // Zeros, to be loaded.
  template <class W>
  static void make(W& weight, const M& mesh, const typename W::shape_type& shape) {
    weight = typeshard::detail::zeros_of<W>(mesh, extents_of(shape), {});
  }

  template <int In>
  static auto project(const auto& x, const auto& weight, const auto& bias) {
    return bias.has_value() ? linear<In>(x, weight, bias) : linear<In>(x, weight);
  }

  // Queries and results are [batch, tokens, heads, ...].
  auto attend(const auto& q_plain, const auto& q_rope, const auto& latent, const auto& k_rope,
              const AttentionMask& mask) const {
    return expand_heads(q_plain, q_rope, latent, k_rope,
                        [&](const auto&... qkv) { return ring_attention(qkv..., mask, options_); });
  }

  auto attend(const auto& q_plain, const auto& q_rope, const auto& latent, const auto& k_rope, Cache& cache) const {
    if (!output_.mesh().is_reproducible()) return absorb_heads(q_plain, q_rope, latent, k_rope, cache.latents);
    return expand_heads(q_plain, q_rope, latent, k_rope,
                        [&](const auto&... qkv) { return attention(qkv..., cache.heads, options_); });
  }

  // Expands the latents into keys and values for each head, for `core(q, k, v)`.
  template <class S, class... P>
  auto expand_heads(const Tensor<A, S, M, P...>& q_plain, const auto& q_rope, const auto& latent, const auto& k_rope,
                    const auto& core) const {
    const auto [batch, tokens, heads, plain] = q_plain.shape().to_array();
    const Shape<dyn, dyn, 1, dyn> with_group{heads, plain + value_dims_, sizes_.kv_rank};
    const auto [k_plain, v] = split<3>(linear<2>(latent, reshape<On<tp, Shard<0>>>(latent_up_, with_group)), plain);
    const auto for_each_head = zeros<A, On<tp, Shard<0>>>(output_.mesh(), Shape<dyn, 1>{heads});
    const auto q = reshape<P...>(concat<3>(q_plain, q_rope),
                                 Shape<dyn, dyn, dyn, 1, dyn>{batch, tokens, heads, plain + rope_dims_});
    const auto y = core(q, concat<3>(k_plain, k_rope + for_each_head), v);
    return reshape<P...>(y, Shape<dyn, dyn, dyn, dyn>{batch, tokens, heads, value_dims_});
  }

  // Absorbs `latent_up_` into the queries and the results instead, so that all heads are one group on one
  // KV head. A head's rows of `latent_up_` give its keys and then its values, hence the zero padding and the slice.
  auto absorb_heads(const auto& q_plain, const auto& q_rope, const auto& latent, const auto& k_rope,
                    KvCache<A, M>& cache) const {
    const auto [batch, tokens, heads, plain] = q_plain.shape().to_array();
    const auto padding =
        zeros<A, On<tp, Shard<2>>>(output_.mesh(), Shape<dyn, dyn, dyn, dyn>{batch, tokens, heads, value_dims_});
    const auto absorbed = transpose<1, 2>(matmul(transpose<1, 2>(concat<3>(q_plain, padding)), latent_up_));
    const auto q = reshape<On<tp, Shard<3>>>(
        concat<3>(absorbed, q_rope), Shape<dyn, dyn, 1, dyn, dyn>{batch, tokens, heads, sizes_.kv_rank + rope_dims_});
    const auto y = attention(q, concat<3>(latent, k_rope), latent, cache, options_);
    const auto mixed = reshape<On<tp, Shard<2>>>(y, Shape<dyn, dyn, dyn, dyn>{batch, tokens, heads, sizes_.kv_rank});
    if constexpr (is_on_gpu<M>) {
      return slice<3>(batched_by_head(mixed), plain, value_dims_);
    } else {
      return slice<3>(grouped_by_head(mixed), plain, value_dims_);
    }
  }

  // Multiplies x [batch, tokens, heads, kv_rank] by each head's matrix, in one batched matmul. The weight is the left
  // operand, so that x is transposed and the weight is not.
  auto batched_by_head(const auto& x) const {
    const auto y = matmul(latent_up_, transpose<2, 3>(transpose<1, 2>(x)));
    return transpose<1, 2>(transpose<2, 3>(y));
  }

  // The same product as a grouped GEMM with a group for each head, which takes 16-bit weights with fp32 activations.
  auto grouped_by_head(const auto& x) const {
    const auto [batch, tokens, heads, rank] = x.shape().to_array();
    const auto own = to_local(transpose<0, 2>(x));
    const Index held = own.shape().to_array()[0];
    const Index outputs = sizes_.plain_dims + value_dims_;
    const std::vector<Index> counts(static_cast<std::size_t>(held), tokens * batch);
    const auto y =
        GroupedLinear(to_local(latent_up_))(reshape(own, LocalShape<dyn, dyn>{held * tokens * batch, rank}), counts);
    return transpose<0, 2>(
        from_local<On<tp, Shard<0>>>(output_.mesh(), Shape<dyn, dyn, dyn, dyn>{heads, tokens, batch, outputs},
                                     reshape(y, LocalShape<dyn, dyn, dyn, dyn>{held, tokens, batch, outputs})));
  }

  LatentSettings sizes_;
  Index rope_dims_;
  Index value_dims_;
  AttentionOptions options_;

  Whole<dyn, dyn> query_down_;
  Bias<dyn> query_bias_;
  RmsNorm<N, dyn, M> query_norm_;
  // [heads, plain + rope, query_rank or hidden]
  ByHead<T, 0> query_up_;
  // [1, kv_rank + rope, hidden]
  Whole<1, dyn, dyn> latent_down_;
  Bias<1, dyn> latent_bias_;
  RmsNorm<N, dyn, M> latent_norm_;
  // [heads, plain + value, kv_rank]. Absorbing multiplies by its transpose too, so loading dequantises it.
  mutable ByHead<std::conditional_t<Element<T>, T, A>, 0> latent_up_;
  // [hidden, heads, value]
  ByHead<T, 1> output_;
  Bias<dyn> output_bias_;
};

}  // namespace lm
