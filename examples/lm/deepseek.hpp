// DeepSeek-V3: Llama's embedding and head, around blocks of latent attention and a mixture of experts.
#pragma once

#include <numeric>
#include <string>
#include <string_view>
#include <type_traits>
#include <typeshard/experts.hpp>

#include "deepseek_attention.hpp"
#include "llama.hpp"

namespace lm {

// The experts use a second mesh of the same ranks: ep splits the experts, and etp each expert's features.
struct ep : Axis<"ep"> {};
struct etp : Axis<"etp"> {};

// etp is as large as tp and the ranks that ep leaves allow. The remaining ranks hold replicas, along an axis named dp
// so that FSDP shards those too.
template <class M>
auto expert_mesh(const M& mesh, Index ranks) {
  const Index features = std::gcd(mesh.size(tp{}), mesh.size() / ranks);
  if constexpr (allowed<op::axes<dp>, M>) {
    return refactor<dp, ep, etp>(mesh, {mesh.size() / ranks / features, ranks, features});
  } else {
    return refactor<ep, etp>(mesh, {ranks, features});
  }
}

template <class T, class A, class M, class N = T>
struct DeepSeek : Llama<T, A, M, N> {
  using Norm = RmsNorm<N, dyn, M>;
  using Router = TopKRouter<N, dyn, dyn, M>;
  using Routed = RoutedExperts<T, dyn, dyn, dyn, decltype(expert_mesh(std::declval<M>(), 1)), ep, etp>;
  using Shared = SharedExpert<T, dyn, dyn, M, tp>;

  // The first layers have no router, and their whole MLP is a shared expert.
  using Layers = ResidualBlock<A, Norm, LatentAttention<T, A, M, N>, MixtureOfExperts<Router, Routed, Shared>>;

  struct Block : Layers {
    using Layers::attention_norm, Layers::attention, Layers::mlp_norm, Layers::mlp;

    Block(const M& mesh, const Settings& model, Index layer)
        : Layers{.attention_norm{mesh, Vector{model.hidden}, model.norm_eps},
                 .attention{mesh, model},
                 .mlp_norm{mesh, Vector{model.hidden}, model.norm_eps},
                 .mlp = {}},
          use_(model.expert_use) {
      const ExpertSettings& experts = model.experts;
      const bool is_dense = layer < experts.dense_layers;
      if (const Index ffn = is_dense ? model.ffn : experts.shared_ffn; ffn > 0)
        mlp.shared = {mesh, Matrix{model.hidden, ffn}};
      if (is_dense) return;
      mlp.router.weight = zeros<N, On<tp, Replicate>>(mesh, Matrix{experts.routed, model.hidden});
      mlp.router.bias = zeros<float, On<tp, Replicate>>(mesh, Vector{experts.routed});
      mlp.router.options = RouterOptions{.top_k = experts.per_token,
                                         .scores = RouterScores::sigmoid,
                                         .groups = experts.groups,
                                         .top_groups = experts.groups_per_token,
                                         .normalize = experts.normalize,
                                         .scale = experts.scale};
      mlp.experts = {expert_mesh(mesh, use_.ranks), Shape<dyn, dyn, dyn>{experts.routed, model.hidden, experts.ffn}};
    }

    // Split tokens, as in training, are dispatched to their experts. Replicated tokens, as in decoding, do not move,
    // and the routed experts' Partial result shares the shared expert's all-reduce.
    template <bool IsTraining = false, class X>
    X feed_forward(const X& x) const {
      using Sum = typename X::element_type;
      const X normed = mlp_norm(x);
      if (!is_routed()) return x + converted<Sum>(mlp.shared(converted<A>(normed)));
      auto routing = mlp.router(normed);
      if constexpr (IsTraining) {
        if (use_.balance_loss > 0) {
          routing.weights = with_loss(routing.weights, balance_loss(routing), use_.balance_loss);
        }
        if (use_.bias_rate > 0) {
          // The load differs between the two runs of `recompute`, so NoGrad keeps it out of their comparison.
          const NoGrad no_grad(x.mesh());
          load_ = load_.has_value() ? Load(load_ + expert_load(routing)) : expert_load(routing);
        }
      }
      return x + converted<Sum>(mlp(converted<A>(normed), routing));
    }

    template <class X>
    X operator()(const X& x, const auto& rotation, const AttentionMask& mask) const {
      return feed_forward<true>(this->attend(x, rotation, mask));
    }

    // Call it after the optimizer's step. The bias update uses only the signs of differences, so it does no harm that
    // `recompute` counts each token twice.
    void end_step(bool was_applied) const {
      const Load load = std::exchange(load_, {});
      if (was_applied && load.has_value()) mlp.router.update_bias(load, use_.bias_rate);
    }

    void stored(auto& file) const {
      file.tensor("input_layernorm.weight", attention_norm.weight);
      attention.stored(file);
      file.tensor("post_attention_layernorm.weight", mlp_norm.weight);
      file.tensor("mlp.gate.weight", mlp.router.weight);
      file.tensor("mlp.gate.e_score_correction_bias", mlp.router.bias);
      if (mlp.shared.down.has_value()) stored_mlp(file, is_routed() ? "mlp.shared_experts." : "mlp.", mlp.shared, -1);
      for (Index e = 0; is_routed() && e < mlp.router.weight.template extent<0>(); ++e) {
        stored_mlp(file, "mlp.experts." + std::to_string(e) + ".", mlp.experts, e);
      }
    }

   private:
    template <class Ranks>
    struct Counts;
    template <class D, class... Axes>
    struct Counts<Mesh<D, Axes...>> : std::type_identity<TensorOn<Index, Vector, M, On<Axes, Partial<>>...>> {};
    // How many of this rank's tokens were routed to each expert in this step.
    using Load = typename Counts<M>::type;

    bool is_routed() const { return mlp.router.weight.has_value(); }

    // A checkpoint has three matrices for each expert. `expert` is its index, or -1 for a layer that is a single MLP.
    static void stored_mlp(auto& file, std::string_view name, const auto& layer, Index expert) {
      file.entry({name, "gate_proj.weight", 2, {.index = 0, .expert = expert}}, layer.gate_up);
      file.entry({name, "up_proj.weight", 2, {.index = 1, .expert = expert}}, layer.gate_up);
      file.entry({name, "down_proj.weight", 1, {.expert = expert}}, layer.down);
    }

    ExpertUse use_;
    mutable Load load_;
  };
};

}  // namespace lm
