// A router's options, and its operations on scores [tokens..., experts]. None communicates.
#pragma once

#include <concepts>
#include <cstdint>

#include "typeshard/moe/permute.hpp"
#include "typeshard/moe/rules.hpp"
#include "typeshard/ops/top_k.hpp"

namespace typeshard {

/// How a router turns its logits into scores.
enum class RouterScores : std::uint8_t { softmax, sigmoid };

/// What a group of experts is ranked by: the sum of its best two biased scores, as in DeepSeek-V3, or its best.
enum class GroupScore : std::uint8_t { best_two, best };

/// How a `TopKRouter` chooses and weighs experts.
struct RouterOptions {
  Index top_k = 1;
  RouterScores scores = RouterScores::softmax;
  /// The experts form this many equal, consecutive groups, and a token chooses within its best `top_groups`.
  Index groups = 1;
  Index top_groups = 1;
  GroupScore group_score = GroupScore::best_two;
  /// Divides a token's weights by their sum.
  bool normalize = false;
  /// Then multiplies them. Nothing else applies it, and a shared expert does not get it.
  double scale = 1;
};

namespace detail {

// What is wrong with the options, or null.
constexpr const char* router_problem(const RouterOptions& o, Index experts) {
  if (o.groups < 1 || experts % o.groups != 0) return "groups divide the number of experts";
  if (o.top_groups < 1 || o.top_groups > o.groups) return "top_groups lies between 1 and its groups";
  if (o.top_k < 1 || o.top_k > experts / o.groups * o.top_groups) {
    return "top_k lies between 1 and the number of experts in its top_groups";
  }
  return __builtin_isfinite(o.scale) ? nullptr : "scale is finite";
}

TYPESHARD_COLD inline void require_router(const RouterOptions& o, Index experts, const DeviceMesh& mesh,
                                          const CallSite& site) {
  if (const char* problem = router_problem(o, experts)) {
    fail_on(mesh.rank().index(), site, join({"typeshard: a router's ", problem}),
            join({experts, " experts, top_k ", o.top_k, ", groups ", o.groups, ", top_groups ", o.top_groups}));
  }
}

// Group-limited top-k of scores [tokens, experts]. `bias` may be null.
template <std::floating_point T>
struct GroupLimitedTopK {
  const T* scores;
  const T* bias;
  Index experts, groups, top_groups, top_k;
  GroupScore group_score;

  TYPESHARD_HOST_DEVICE Candidate<T> at(Index token, Index expert) const {
    const T score = scores[token * experts + expert];
    return Candidate<T>{bias != nullptr ? score + bias[expert] : score, expert};
  }

  // For each token and group: its best score, or the sum of its best two.
  TYPESHARD_HOST_DEVICE void operator()(Index item, T* group_scores) const {
    const Index token = item / groups;
    const Index size = experts / groups;
    const Index first = item % groups * size;
    T best = at(token, first).value;
    T second = lowest<T>;
    for (Index e = first + 1; e < first + size; ++e) {
      const T value = at(token, e).value;
      const T lower = value < best ? value : best;
      second = lower > second ? lower : second;
      best = value > best ? value : best;
    }
    group_scores[item] = group_score == GroupScore::best_two && size > 1 ? best + second : best;
  }

  TYPESHARD_HOST_DEVICE bool is_top_group(const T* row, Index group) const {
    Index better = 0;
    for (Index g = 0; g < groups; ++g) better += Candidate<T>{row[g], g}.beats(Candidate<T>{row[group], group}) ? 1 : 0;
    return better < top_groups;
  }

  // For each token: its best `top_k` experts, best first, from its best `top_groups` groups.
  TYPESHARD_HOST_DEVICE void operator()(Index token, Index* ids, const T* group_scores) const {
    Index* best = ids + token * top_k;
    const Index size = experts / groups;
    Index found = 0;
    Candidate<T> last{0, -1};
    for (Index group = 0; group < groups; ++group) {
      if (top_groups < groups && !is_top_group(group_scores + token * groups, group)) continue;
      for (Index e = group * size; e < (group + 1) * size; ++e) {
        const Candidate<T> next = at(token, e);
        if (found == top_k && !next.beats(last)) continue;
        Index i = found < top_k ? found++ : top_k - 1;
        for (; i > 0 && next.beats(at(token, best[i - 1])); --i) best[i] = best[i - 1];
        best[i] = e;
        last = at(token, best[found - 1]);
      }
    }
  }
};

// The ids of each token's experts. The bias may be an empty handle.
struct SelectExperts {
  static constexpr const char* name = "a router";
  static constexpr OpTraits traits{.optional = bit(1), .takes_any_split = true};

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
    const GroupLimitedTopK<T> top_k{scores.data(), bias.data(), scores.extent(-1), o.groups,
                                    o.top_groups,  o.top_k,     o.group_score};
    const Array groups =
        local_matrix(ctx->rank(), dtype_of<T>, tokens, o.top_groups < o.groups ? o.groups : 0, ctx->site);
    Kernels<D>::for_each(ctx->queue(), top_k, groups->box.count, groups->as<T>());
    Kernels<D>::for_each(ctx->queue(), top_k, tokens, ids.data(), groups->as<const T>());
  }
};

// The unbiased scores of the chosen experts, and what turns them into weights.
template <std::floating_point T>
struct TopKWeights {
  const T* scores;
  const Index* ids;
  Index experts, top_k;
  bool normalizes;
  T scale;

  TYPESHARD_HOST_DEVICE Index score_index(Index token, Index j) const {
    return token * experts + ids[token * top_k + j];
  }

  TYPESHARD_HOST_DEVICE T divisor(Index token) const {
    if (!normalizes) return 1;
    T sum = 0;
    for (Index j = 0; j < top_k; ++j) sum += scores[score_index(token, j)];
    return sum + static_cast<T>(1e-20);
  }

  // For each token: its weights.
  TYPESHARD_HOST_DEVICE void operator()(Index token, T* weights) const {
    const T sum = divisor(token);
    for (Index j = 0; j < top_k; ++j) weights[token * top_k + j] = scores[score_index(token, j)] / sum * scale;
  }

  // For each token: the gradient of its scores, which holds zeros.
  TYPESHARD_HOST_DEVICE void operator()(Index token, T* d_scores, const T* d_weights) const {
    const T* dy = d_weights + token * top_k;
    const T sum = divisor(token);
    T mean = 0;
    for (Index j = 0; normalizes && j < top_k; ++j) mean += dy[j] * (scores[score_index(token, j)] / sum);
    for (Index j = 0; j < top_k; ++j) d_scores[score_index(token, j)] = (dy[j] - mean) / sum * scale;
  }
};

// The weights of the experts that were chosen from these scores.
struct RoutingWeights {
  static constexpr const char* name = "a router";
  static constexpr OpTraits traits{.takes_any_split = true, .partial_gradient = PartialGradient::kept};

  bool normalizes;
  double scale;

  static constexpr InferResult rule(const Layout& scores, const Layout& ids) { return as_type(ids, scores.dtype); }

  template <std::floating_point T>
  TopKWeights<T> kernel(In<T> scores, In<Index> ids) const {
    return {scores.data(), ids.data(), scores.extent(-1), ids.extent(-1), normalizes, static_cast<T>(scale)};
  }
  template <Device D, std::floating_point T>
  auto forward(const Context<D>& ctx, Out<T> weights, In<T> scores, In<Index> ids) const {
    Kernels<D>::for_each(ctx->queue(), kernel<T>(scores, ids), token_count(*ids), weights.data());
    return ctx.save_for_backward(scores, ids);
  }
  template <Device D, std::floating_point T>
  void backward(const Context<D>& ctx, Out<T> d_scores, Out<Index> /*none*/, In<T> dy, In<T> scores,
                In<Index> ids) const {
    ctx.zero(d_scores);
    Kernels<D>::for_each(ctx->queue(), kernel<T>(scores, ids), token_count(*ids), d_scores.data(), dy.data());
  }
};

// Tokens per expert, of ids [tokens..., k] among the experts of scores [tokens..., experts]: each rank's own counts.
struct ExpertLoad {
  static constexpr const char* name = "expert_load";
  static constexpr OpTraits traits{.takes_any_split = true};

  static constexpr InferResult rule(const Layout& scores, const Layout& ids) {
    if (const Status status = rules::same_tokens(scores, ids); !status.ok()) return status;
    return summed_on(with_shape(with_placements(ids, {}), DType::i64, {1, {scores.extent[scores.dims - 1]}}),
                     shard_axes(ids));
  }

  template <Device D, std::floating_point T>
  static void forward(const Context<D>& ctx, Out<Index> load, In<T> scores, In<Index> ids) {
    const Index experts = scores.extent(-1);
    const Array counts = slot_list(ctx->rank(), experts + 1, ctx->site);
    sort_by_expert<D, float>(*pack_assignments<D, float>(*ids, nullptr, experts, ctx->site), {0, experts},
                             counts->as<Slot>(), ctx->site);
    Kernels<D>::map(ctx->queue(), ScalarIdentity{}, DenseLoop{experts}, load.data(), Input<Slot>{counts->as<Slot>()});
  }
};

// For each token: `factor` times the mean of the experts' loads, weighted by its scores; or, given the gradient `g` of
// that, the gradient of the scores.
template <std::floating_point T>
struct ExpectedLoad {
  Index experts;
  T factor;

  TYPESHARD_HOST_DEVICE void operator()(Index token, T* out, const T* scores, const Index* load, const T* g) const {
    const T* row = scores + token * experts;
    T sum = static_cast<T>(1e-20);
    T weighted = 0;
    for (Index e = 0; e < experts; ++e) {
      sum += row[e];
      weighted += row[e] * static_cast<T>(load[e]);
    }
    const T mean = weighted / sum;
    if (g == nullptr) out[token] = factor * mean;
    for (Index e = 0; g != nullptr && e < experts; ++e) {
      out[token * experts + e] = g[token] * factor * (static_cast<T>(load[e]) - mean) / sum;
    }
  }
};

// Each token's share of the load-balancing loss. `load` is Replicate, and counts `top_k` for each token.
struct BalanceLoss {
  static constexpr const char* name = "balance_loss";
  static constexpr OpTraits traits{.takes_any_split = true, .partial_gradient = PartialGradient::kept};

  Index top_k;

  static constexpr InferResult rule(Layout scores, const Layout& /*load*/) {
    scores.extent[--scores.dims] = 0;
    return scores;
  }

  template <Device D, std::floating_point T>
  auto forward(const Context<D>& ctx, Out<T> losses, In<T> scores, In<Index> load) const {
    run<D, T>(ctx, losses, nullptr, scores, load);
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
    const auto factor = static_cast<T>(static_cast<double>(load.numel()) / (static_cast<double>(top_k) * all * all));
    Kernels<D>::for_each(ctx->queue(), ExpectedLoad<T>{load.numel(), factor}, token_count(*scores), out.data(),
                         scores.data(), load.data(), dy);
  }
};

}  // namespace detail
}  // namespace typeshard
