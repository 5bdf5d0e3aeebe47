// The router of a mixture of experts, and the two ways to keep the experts evenly loaded.
#pragma once

#include <concepts>
#include <utility>

#include "typeshard/moe/router_ops.hpp"
#include "typeshard/nn/mlp.hpp"
#include "typeshard/ops/cast.hpp"
#include "typeshard/ops/reduce.hpp"
#include "typeshard/ops/scalar.hpp"
#include "typeshard/ops/softmax.hpp"

namespace typeshard {
namespace detail {

template <AnyTensor X>
auto replicated(const X& x, SourceLocation where) {
  return placed_like<TensorOn<typename X::element_type, Shape<>, typename X::mesh_type>>(x, where);
}

// For each expert: moves its bias by `rate` against the way in which its load differs from the mean.
template <std::floating_point T>
struct UpdateExpertBias {
  Index experts;
  T rate;

  TYPESHARD_HOST_DEVICE void operator()(Index expert, T* bias, const Index* load) const {
    Index surplus = 0;
    for (Index e = 0; e < experts; ++e) surplus += load[expert] - load[e];
    if (surplus != 0) bias[expert] += surplus > 0 ? -rate : rate;
  }
};

// Both are Replicate.
template <Device D, std::floating_point T>
[[gnu::noinline]] void update_expert_bias(const Array& bias, const Array& load, double rate, const CallSite& site) {
  const Traced traced = operation_span(site);
  const OpScope scope = scope_of(bias, site);
  const DeviceMesh& mesh = enter({&bias, &load}, site);
  require(rules::same_extent(load->layout, 0, bias->layout, 0), mesh, site);
  require_scale(rate, "the rate", mesh, site);
  check_arguments(mesh, {argument_bits(rate)}, site);
  prepare_write(*bias, site);
  const Index experts = bias->box.count;
  Kernels<D>::for_each(mesh.rank().queue(), UpdateExpertBias<T>{experts, static_cast<T>(rate)}, experts, bias->as<T>(),
                       load->as<const Index>());
  finished(scope, bias, site);
  note_written(*bias);
}

}  // namespace detail

namespace op {

/// Input, weight.
struct route {
  static constexpr InferResult rule(const Layout& x, const Layout& weight) {
    const Status status = rules::token_rows(x);
    return status.ok() ? rules::linear(x, weight, nullptr, 1).outcome : status;
  }
};

/// Tensor, loss. Passes x's gradient on, and gives the loss a constant one.
struct with_loss {
  static constexpr const char* name = "with_loss";
  static constexpr OpTraits traits{
      .takes_any_split = true, .kind = GradFn::Kind::auxiliary_loss, .partial_gradient = PartialGradient::kept};

  double weight;
  // `backward` runs once for each replica set that has a partial sum of the gradient.
  mutable bool is_given = false;

  static constexpr InferResult rule(const Layout& x, const Layout& loss) {
    if (loss.dims != 0) return Status{rule::loss_is_scalar, {{Label::dimensions, loss.dims}}};
    if (!is_floating(x.dtype)) return rules::refuse_integer(x.dtype);
    return loss.dtype == x.dtype ? InferResult(x) : rules::refuse_elements(x.dtype, loss.dtype);
  }

  template <Device D, Floating T>
  static void forward(const Context<D>& ctx, Out<T> y, In<T> x, In<T> /*loss*/) {
    share_memory(*y, *x, ctx->site);
  }
  template <Device D, Floating T>
  void backward(const Context<D>& ctx, In<T> dy) const {
    ctx->grad->accumulate(0, array_of(dy));
    if (std::exchange(is_given, true)) return;
    ctx->grad->accumulate(1, scalar_array<T>(array_of(dy), weight * ctx->rank().gradients().loss_weight, ctx->site));
  }
};

}  // namespace op

/// What a router has decided. All three lie like its input, and the floating ones are float, or double for doubles.
template <detail::AnyTensor Ids, detail::AnyTensor Weights, detail::AnyTensor All>
struct Routing {
  /// `Index` [tokens..., top_k], best first; the lower number wins a tie.
  Ids experts;
  /// [tokens..., top_k], from the unbiased scores, with the scaling factor in them.
  Weights weights;
  /// [tokens..., experts], unbiased.
  All scores;
};

/// Chooses each token's experts from x [tokens..., Hidden], whose tokens may be split in any way. Its weight is
/// replicated, and its logits are computed in fp32 or wider. No communication.
template <Element T, Index Count, Index Hidden, detail::AnyMesh M>
class TopKRouter {
 public:
  using weight_type = TensorOn<T, Shape<Count, Hidden>, M>;
  using bias_type = TensorOn<detail::Wide<T>, Shape<Count>, M>;

  weight_type weight;
  /// Added to the scores for choosing only. It has no gradient, and may be an empty handle.
  bias_type bias;
  RouterOptions options;

  TopKRouter() = default;
  TopKRouter(weight_type w, bias_type selection_bias, const RouterOptions& settings)
      : weight(std::move(w)), bias(std::move(selection_bias)), options(settings) {}

  /// Xavier-normal weights and a bias of zeros, for sizes [experts, hidden].
  TopKRouter(const M& mesh, const Shape<Count, Hidden>& sizes, Key key, const RouterOptions& settings,
             detail::SourceLocation where = {})
      : weight(detail::xavier_normal<weight_type>(mesh, sizes, key, where)),
        bias(detail::initial_bias<bias_type>(mesh, sizes, WithBias::yes, where)),
        options(settings) {
    detail::require_router(options, extents_of(sizes).at[0], device_mesh_of(mesh), {"a router", where});
  }

  void parameters(auto& list) const {
    list.add("weight", weight);
    list.buffer("bias", bias);
  }

  template <detail::AnyTensor X>
  auto operator()(const X& x, detail::SourceLocation where = {}) const {
    using Inferred = detail::Infer<op::route, X, weight_type>;
    if constexpr (Inferred::ok) {
      const auto logits = linear(cast<detail::Wide<T>>(x, where), weight, where);
      auto scores = options.scores == RouterScores::softmax ? softmax<-1>(logits, where) : sigmoid(logits, where);
      auto ids = detail::call_op(where, detail::SelectExperts{options}, scores, bias);
      auto weights = detail::call_op(where, detail::RoutingWeights{options.normalize, options.scale}, scores, ids);
      return Routing<decltype(ids), decltype(weights), decltype(scores)>{std::move(ids), std::move(weights),
                                                                         std::move(scores)};
    } else {
      detail::Reason<Inferred>::raise();
      using Refused = detail::RefusedTensor<T, M>;
      return Routing<Refused, Refused, Refused>{};
    }
  }

  /// Lowers the bias of each expert whose `load` is above the mean by `rate`, and raises those below. `load` is
  /// `expert_load`, or a sum of those over micro-batches. One all-reduce if that is Partial.
  template <Index Extent, class... P>
  void update_bias(const Tensor<Index, Shape<Extent>, M, P...>& load, double rate,
                   detail::SourceLocation where = {}) const {
    detail::update_expert_bias<typename M::device_type, detail::Wide<T>>(
        array_of(bias), array_of(detail::replicated(load, where)), rate, {"update_bias", where});
  }
};

/// How many tokens have chosen each expert, as `Index` [experts]; Partial along the axes that split the tokens. No
/// communication.
template <class Ids, class Weights, class All>
auto expert_load(const Routing<Ids, Weights, All>& routing, detail::SourceLocation where = {}) {
  return detail::call_op(where, detail::ExpertLoad{}, routing.scores, routing.experts);
}

/// The number of experts times the sum, over them, of the share of all choices times the mean normalised score: 1 when
/// either is even. Both are over the tokens of all ranks, by two small all-reduces, and the result is replicated.
template <class Ids, class Weights, class All>
auto balance_loss(const Routing<Ids, Weights, All>& routing, detail::SourceLocation where = {}) {
  const auto load = detail::replicated(expert_load(routing, where), where);
  const detail::BalanceLoss per_token{routing.experts.shape(where).to_array().back()};
  return detail::replicated(sum(detail::call_op(where, per_token, routing.scores, load), where), where);
}

/// `x` itself; but a backward pass that goes through the result also adds `weight` times the gradient of the scalar
/// `loss`. So a block can have a balancing loss without returning it, in a pipeline or `recompute` too. Like the main
/// loss, it gets the loss scale and micro-batch weight of `Pipeline::train`, and the `scale` of `backward`.
template <detail::AnyTensor X, detail::AnyTensor Loss>
auto with_loss(const X& x, const Loss& loss, double weight, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::with_loss{weight}, x, loss);
}

}  // namespace typeshard
