// A router's operations on scores [tokens..., experts]. None communicates.
#pragma once

#include <concepts>
#include <utility>

#include "typeshard/moe/grouped_ops.hpp"
#include "typeshard/moe/router_options.hpp"
#include "typeshard/moe/slots.hpp"
#include "typeshard/ops/scalar.hpp"

namespace typeshard {
namespace detail {

TYPESHARD_COLD inline void require_router(const RouterOptions& o, Index experts, const DeviceMesh& mesh,
                                          const CallSite& site) {
  if (const char* problem = router_problem(o, experts)) {
    fail_on(mesh.rank().index(), site, join({"typeshard: a router's ", problem}),
            join({experts, " experts, top_k ", o.top_k, ", groups ", o.groups, ", top_groups ", o.top_groups}));
  }
}

// The numbers of each token's experts. The bias may be an empty handle.
struct ChooseExperts {
  static constexpr const char* name = "a router";
  static constexpr OpTraits traits{.optional = bit(1)};

  RouterOptions options;

  template <AnyTensor Scores, AnyTensor Bias>
  static constexpr InferResult infer() {
    return rules::with_last(Traits<Scores>::declared, DType::i64, dyn);
  }
  InferResult rule(const Layout& scores, const Layout* bias) const {
    const Status status = bias != nullptr ? rules::same_extent(*bias, 0, scores, scores.dims - 1) : Status{};
    return status.ok() ? InferResult(rules::with_last(scores, DType::i64, options.top_k)) : status;
  }

  template <Device D, std::floating_point T>
  void forward(const Context<D>& ctx, Out<Index> ids, In<T> scores, In<T> bias) const {
    const RouterOptions& o = options;
    require_router(o, scores.extent(-1), ctx->mesh, ctx->site);
    const Index tokens = token_count(*scores);
    const routing::Biased<T> biased{scores.data(), bias.data(), scores.extent(-1)};
    const Array groups =
        local_matrix(ctx->rank(), dtype_of<T>, tokens, o.top_groups < o.groups ? o.groups : 0, ctx->site);
    Kernels<D>::for_each(
        ctx->queue(), routing::ScoreGroups<T>{biased, o.groups, o.group_score == GroupScore::best_two, groups->as<T>()},
        groups->box.count);
    Kernels<D>::for_each(ctx->queue(),
                         routing::Choose<T>{biased, o.groups, o.top_groups, o.top_k, groups->as<const T>(), ids.data()},
                         tokens);
  }
};

// The weights of the experts that were chosen from these scores.
struct WeighExperts {
  static constexpr const char* name = "a router";
  static constexpr OpTraits traits{.partial_gradient = PartialGradient::kept};

  bool normalizes;
  double scale;

  static constexpr InferResult rule(const Layout& scores, const Layout& ids) { return as_type(ids, scores.dtype); }

  template <std::floating_point T>
  routing::Chosen<T> chosen(In<T> scores, In<Index> ids) const {
    return {scores.data(), ids.data(), scores.extent(-1), ids.extent(-1), normalizes, static_cast<T>(scale)};
  }
  template <Device D, std::floating_point T>
  auto forward(const Context<D>& ctx, Out<T> weights, In<T> scores, In<Index> ids) const {
    Kernels<D>::for_each(ctx->queue(), routing::Weigh<T>{chosen<T>(scores, ids), weights.data()}, token_count(*ids));
    return ctx.save_for_backward(scores, ids);
  }
  template <Device D, std::floating_point T>
  void backward(const Context<D>& ctx, Out<T> d_scores, Out<Index> /*none*/, In<T> dy, In<T> scores,
                In<Index> ids) const {
    ctx.zero(d_scores);
    Kernels<D>::for_each(ctx->queue(), routing::WeighGradient<T>{chosen<T>(scores, ids), dy.data(), d_scores.data()},
                         token_count(*ids));
  }
};

// Of choices [tokens..., k] among the experts of scores [tokens..., experts]: each rank's own counts.
struct CountChoices {
  static constexpr const char* name = "expert_load";

  static constexpr InferResult rule(const Layout& scores, const Layout& ids) {
    if (const Status status = rules::same_tokens(scores, ids); !status.ok()) return status;
    return rules::with_terms(with_shape(with_placements(ids, {}), DType::i64, {1, {scores.extent[scores.dims - 1]}}),
                             shard_axes(ids));
  }

  template <Device D, std::floating_point T>
  static void forward(const Context<D>& ctx, Out<Index> load, In<T> scores, In<Index> ids) {
    const Index experts = scores.extent(-1);
    const Array counts = slot_list(ctx->rank(), experts + 1, ctx->site);
    sort_by_expert<D, float>(*pack_choices<D, float>(*ids, nullptr, experts, ctx->site), {0, experts},
                             counts->as<Slot>(), ctx->site);
    Kernels<D>::map(ctx->queue(), ScalarIdentity{}, DenseLoop{experts}, load.data(), Input<Slot>{counts->as<Slot>()});
  }
};

// Each token's part of the balancing loss. `load` is Replicate, and counts `choices` for each token.
struct Imbalance {
  static constexpr const char* name = "balance_loss";
  static constexpr OpTraits traits{.partial_gradient = PartialGradient::kept};

  Index choices;

  static constexpr InferResult rule(Layout scores, const Layout& /*load*/) {
    scores.extent[--scores.dims] = 0;
    return scores;
  }

  template <Device D, std::floating_point T>
  auto forward(const Context<D>& ctx, Out<T> terms, In<T> scores, In<Index> load) const {
    run<D, T>(ctx, terms, nullptr, scores, load);
    return ctx.save_for_backward(scores, load);
  }
  template <Device D, std::floating_point T>
  void backward(const Context<D>& ctx, Out<T> d_scores, Out<Index> /*none*/, In<T> dy, In<T> scores,
                In<Index> load) const {
    run<D, T>(ctx, d_scores, dy.data(), scores, load);
  }

  template <Device D, std::floating_point T>
  void run(const Context<D>& ctx, Out<T> out, const T* dy, In<T> scores, In<Index> load) const {
    const auto all = static_cast<double>(max(product(scores->layout.extent, 0, scores.dims() - 1), 1));
    const auto factor = static_cast<T>(static_cast<double>(load.numel()) / (static_cast<double>(choices) * all * all));
    Kernels<D>::for_each(ctx->queue(),
                         routing::ExpectedLoad<T>{scores.data(), load.data(), load.numel(), factor, dy, out.data()},
                         token_count(*scores));
  }
};

// Both are Replicate.
template <Device D, std::floating_point T>
[[gnu::noinline]] void nudge_bias(const Array& bias, const Array& load, double rate, const CallSite& site) {
  const Traced traced = operation_span(site);
  const OpScope scope = scope_of(bias, site);
  const DeviceMesh& mesh = enter({&bias, &load}, site);
  require(rules::same_extent(load->layout, 0, bias->layout, 0), mesh, site);
  require_scale(rate, "the rate", mesh, site);
  check_arguments(mesh, {argument_bits(rate)}, site);
  prepare_write(*bias, site);
  const Index experts = bias->box.count;
  Kernels<D>::for_each(mesh.rank().queue(),
                       routing::NudgeBias<T>{load->as<const Index>(), experts, static_cast<T>(rate), bias->as<T>()},
                       experts);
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
  static constexpr OpTraits traits{.kind = GradFn::Kind::auxiliary_loss, .partial_gradient = PartialGradient::kept};

  double weight;
  // `backward` runs once for each replica set that has terms of the gradient.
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
}  // namespace typeshard
