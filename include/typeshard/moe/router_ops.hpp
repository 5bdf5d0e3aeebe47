// A router's operations on scores [tokens..., experts]. None communicates.
#pragma once

#include <concepts>
#include <utility>

#include "typeshard/core/trace.hpp"
#include "typeshard/moe/grouped_ops.hpp"
#include "typeshard/moe/router_options.hpp"
#include "typeshard/moe/slots.hpp"

namespace typeshard::detail::compute {

inline Index last_extent(const TensorImpl& x) { return x.layout.extent[x.layout.dims - 1]; }

TYPESHARD_COLD inline void require_router(const RouterOptions& o, Index experts, const DeviceMesh& mesh,
                                          const CallSite& site) {
  if (const char* problem = router_problem(o, experts)) {
    fail_on(mesh.rank().index(), site, join({"typeshard: a router's ", problem}),
            join({experts, " experts, top_k ", o.top_k, ", groups ", o.groups, ", top_groups ", o.top_groups}));
  }
}

// `bias` may be an empty handle.
template <Device D, std::floating_point T>
[[gnu::noinline]] Array choose_experts(const Array& scores, const Array& bias, const RouterOptions& o,
                                       const CallSite& site) {
  const DeviceMesh& mesh = enter({&scores, bias ? &bias : nullptr}, site);
  const Index experts = last_extent(*scores);
  require_router(o, experts, mesh, site);
  check_arguments(mesh,
                  {argument_bits(o.top_k), argument_bits(o.groups), argument_bits(o.top_groups),
                   static_cast<Digest>(o.group_score)},
                  site);
  if (bias) require(rules::same_extent(bias->layout, 0, scores->layout, scores->layout.dims - 1), mesh, site);

  Rank& rank = mesh.rank();
  const Index tokens = token_count(*scores);
  const steps::Biased<T> biased{scores->as<const T>(), bias ? bias->as<const T>() : nullptr, experts};
  const Array groups = local_matrix(rank, dtype_of<T>, tokens, o.top_groups < o.groups ? o.groups : 0, site);
  each<D>(rank, groups->box.count,
          steps::ScoreGroups<T>{biased, o.groups, o.group_score == GroupScore::best_two, groups->as<T>()});
  Array ids = allocate(mesh, rules::with_last(scores->layout, DType::i64, o.top_k), site);
  each<D>(rank, tokens,
          steps::Choose<T>{biased, o.groups, o.top_groups, o.top_k, groups->as<const T>(), ids->as<Index>()});
  return ids;
}

// `ids` were chosen from these scores.
template <Device D, std::floating_point T>
[[gnu::noinline]] Array weigh_experts(const Array& scores, const Array& ids, const RouterOptions& o,
                                      const CallSite& site) {
  const DeviceMesh& mesh = enter({&scores, &ids}, site);
  check_arguments(mesh, {argument_bits(o.scale), argument_bits(Index{o.normalize})}, site);
  const auto chosen = [o](const TensorImpl& all, const TensorImpl& picked) {
    return steps::Chosen<T>{all.as<const T>(), picked.as<const Index>(), last_extent(all), o.top_k,
                            o.normalize,       static_cast<T>(o.scale)};
  };
  Array weights = allocate(mesh, rules::with_last(scores->layout, dtype_of<T>, o.top_k), site);
  each<D>(mesh.rank(), token_count(*ids), steps::Weigh<T>{chosen(*scores, *ids), weights->as<T>()});
  if (Tape* tape = recorder(mesh)) {
    const auto backward = [chosen](BackwardContext& pass) {
      const Array g = pass.gradient();
      const Array out = pass.blank(0);
      fill_identity(*out, Reduction::sum);
      each<D>(g->rank(), token_count(*g),
              steps::WeighGradient<T>{chosen(*pass.saved(0), *pass.saved(1)), g->as<const T>(), out->as<T>()});
      pass.give(0, out);
    };
    tape->record(weights, {{&scores, always}, {&ids, always}}, backward, site);
  }
  return weights;
}

template <Device D>
[[gnu::noinline]] Array expert_load(const Array& scores, const Array& ids, const CallSite& site) {
  const DeviceMesh& mesh = enter({&scores, &ids}, site);
  Array load = allocate_result(rules::expert_load(scores->layout, ids->layout), mesh, site);
  const Index experts = last_extent(*scores);
  const Array counts = slot_list(mesh.rank(), experts + 1, site);
  sort_by_expert<D, float>(*pack_choices<D, float>(*ids, nullptr, experts, site), {0, experts}, counts->as<Slot>(),
                           site);
  Kernels<D>::cast(mesh.rank().queue(), experts, load->as<Index>(), counts->as<const Slot>());
  return load;
}

// Each token's part of the balancing loss. `load` is Replicate, and counts `choices` for each token.
template <Device D, std::floating_point T>
[[gnu::noinline]] Array imbalance(const Array& scores, const Array& load, Index choices, const CallSite& site) {
  const DeviceMesh& mesh = enter({&scores, &load}, site);
  const Index experts = last_extent(*scores);
  const auto all = static_cast<double>(max(product(scores->layout.extent, 0, scores->layout.dims - 1), 1));
  const auto factor = static_cast<T>(static_cast<double>(experts) / (static_cast<double>(choices) * all * all));
  const auto run = [=](const TensorImpl& of, const TensorImpl& counts, const T* g, const TensorImpl& out) {
    each<D>(of.rank(), token_count(of),
            steps::ExpectedLoad<T>{of.as<const T>(), counts.as<const Index>(), experts, factor, g, out.as<T>()});
  };
  Array terms = allocate(mesh, rules::without_last(scores->layout), site);
  run(*scores, *load, nullptr, *terms);
  if (Tape* tape = recorder(mesh)) {
    const auto backward = [run](BackwardContext& pass) {
      const Array g = pass.gradient();
      const Array out = pass.blank(0);
      run(*pass.saved(0), *pass.saved(1), g->as<const T>(), *out);
      pass.give(0, out);
    };
    tape->record(terms, {{&scores, always}, {&load, always}}, backward, site);
  }
  return terms;
}

// Passes the gradient of use 0 on, and gives use 1, a replicated scalar, a constant one.
template <Floating T>
class SideLoss {
 public:
  explicit SideLoss(double weight) : weight_(weight) {}

  void operator()(BackwardContext& pass) const {
    const Array g = pass.gradient();
    pass.give(0, g);
    // A step has a turn for each way in which its gradient came.
    if (std::exchange(is_given_, true)) return;
    pass.give(1, scalar_array<T>(g, weight_ * g->rank().gradients().loss_weight, pass.site()));
  }

 private:
  double weight_;
  mutable bool is_given_ = false;
};

template <Floating T>
[[gnu::noinline]] Array with_loss(const Array& x, const Array& loss, double weight, const CallSite& site) {
  const DeviceMesh& mesh = enter({&x, &loss}, site);
  check_arguments(mesh, {argument_bits(weight)}, site);
  Array y = reinterpret(*x, mesh, x->layout, x->box, site);
  if (Tape* tape = recorder(mesh)) tape->record(y, {{&x}, {&loss}}, SideLoss<T>(weight), site);
  return y;
}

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
  each<D>(mesh.rank(), experts,
          steps::NudgeBias<T>{load->as<const Index>(), experts, static_cast<T>(rate), bias->as<T>()});
  finished(scope, bias, site);
  note_written(*bias);
}

}  // namespace typeshard::detail::compute
