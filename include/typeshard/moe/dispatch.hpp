// Dispatches a rank's tokens to their experts by an all-to-all, and combines the experts' outputs.
#pragma once

#include <functional>
#include <utility>
#include <vector>

#include "typeshard/moe/permute.hpp"
#include "typeshard/moe/rules.hpp"
#include "typeshard/runtime/ragged.hpp"

namespace typeshard::detail {

// Work that needs no result of the all-to-all, and overlaps with it. May be empty.
using OverlapWork = std::function<void()>;

// Packs rows of tokens for the all-to-all to experts that multiply with `Gemm`, and unpacks them to rows of `length`.
template <class Gemm>
struct DispatchFormat {
  template <Device D, Floating X>
  static Array pack(Array rows, const CallSite& /*site*/) {
    return rows;
  }
  template <Device D, Floating X>
  static Array unpack(Array rows, Index /*length*/, const CallSite& /*site*/) {
    return rows;
  }
};

// What the host knows of one dispatch.
struct DispatchPlan {
  RaggedRoutes routes;
  // The rows of each of this rank's experts.
  std::vector<Index> counts;
  Index expert_rows = 0;

  bool exchanges() const { return routes.members > 1; }
};

// The two permutations around the all-to-all. A token has a row in `by_rank` for each rank that it goes to, and a
// received one has a row in `by_expert` for each of its experts there. `by_rank` is empty without an all-to-all.
template <Device D, Floating X>
struct TokenPermutations {
  using G = Wide<X>;
  using Way = RaggedRoutes::Way;

  const DispatchPlan& plan;
  Permutation by_rank;
  Permutation by_expert;
  const CallSite& site;

  Array permute_by_rank(const TensorImpl& tokens) const {
    return permute<D, X>(by_rank, plan.routes.arriving(Way::back), tokens, site);
  }

  Array dispatch(const Array& tokens) const {
    return plan.exchanges() ? exchange_rows(plan.routes, Way::out, permute_by_rank(*tokens), site) : tokens;
  }

  Array permute_by_expert(const TensorImpl& received) const {
    return permute<D, X>(by_expert, plan.expert_rows, received, site);
  }

  // One row for each token, summed on each rank and then over the ranks, both in top-k order.
  Array combine(const TensorImpl& rows) const { return return_to_source<X>(unpermute<D, X>(by_expert, rows, site)); }

  // One value for each assignment.
  Array combine_weights(const TensorImpl& values) const {
    const Index rows = by_expert.source_rows();
    const Array each = sum_rows<D, G>(values, 1, by_expert.destinations(), rows * by_expert.width(), 1, site);
    const Layout layout{dtype_of<G>, 2, 0, {rows, by_expert.width()}};
    return return_to_source<G>(alias(*each, each->mesh, layout, whole_box(layout)));
  }

 private:
  template <Floating T>
  Array return_to_source(Array rows) const {
    if (!plan.exchanges()) return rows;
    return unpermute<D, T>(by_rank, *exchange_rows(plan.routes, Way::back, std::move(rows), site), site);
  }
};

// Reduces the counts of all ranks to this one's all-to-all split sizes and tokens per expert. Each of `sources` rows of
// `table` has the tokens for each of `members` ranks, then the assignments to each listed expert, and last those to
// experts that do not exist. Items are the ranks, our `local` experts, from `first` in the list, and that last column.
struct SplitSizes {
  const Slot* table;
  Index sources, width, members, self, first, local;

  TYPESHARD_HOST_DEVICE Index at(Index source, Index column) const { return table[source * width + column]; }

  TYPESHARD_HOST_DEVICE void operator()(Index i, RaggedLane* lanes, Index* totals) const {
    if (i >= members) {
      Index total = 0;
      for (Index s = 0; s < sources; ++s) total += at(s, i - members < local ? i + first : width - 1);
      totals[i - members] = total;
      return;
    }
    RaggedLane lane{at(self, i), at(i, self), 0, 0, 0, 0};
    for (Index m = 0; m < members; ++m) {
      lane.first_out += m < self ? at(i, m) : 0;
      lane.first_back += m < self ? at(m, i) : 0;
      lane.longest = max(lane.longest, at(i, m));
      lane.digest = (lane.digest ^ lane.digest >> 29U) * 0x9e3779b97f4a7c15U + static_cast<std::uint64_t>(at(i, m));
    }
    lanes[i] = lane;
  }
};

// The ranks along `axes` of the weights' mesh are expert-parallel: they hold different tokens and different weights.
template <Device D, Floating X>
class TokenDispatcher {
  using G = Wide<X>;

 public:
  TokenDispatcher(const TensorImpl& gate_up, int feature_dim, Mask axes, const CallSite& site)
      : plan{RaggedRoutes(gate_up.mesh, axes), std::vector<Index>(to_size(gate_up.box.extent[0]))},
        permutations{plan, {}, {}, site},
        gate_up_(gate_up),
        rank_(gate_up.rank()),
        site_(site),
        shard_axes_(axes & axes_splitting(gate_up.layout, bit(feature_dim))),
        // A rank that has none of its experts' features gets no tokens.
        local_{gate_up.box.offset[0],
               product(gate_up.box.extent, 0, gate_up.box.dims) > 0 ? gate_up.box.extent[0] : 0} {}
  TokenDispatcher(const TokenDispatcher&) = delete;

  // Tokens are packed even without an all-to-all, so that experts see the same values on any mesh.
  template <class Gemm>
  [[gnu::noinline]] void run(const Array& x, const TensorImpl& ids, const TensorImpl& weights,
                             const OverlapWork& overlap_work) {
    Array assignments = pack_assignments<D>(ids, weights.as<const G>(), experts(), site_);
    const Array counts = slot_list(rank_, local_.extent + 1, site_);
    if (plan.exchanges()) {
      all_gather_counts(*assignments, *x);
      // Handing a transfer to another thread pays only if this one has something to do.
      const Overlap overlap = overlap_work ? Overlap::with_compute : Overlap::none;
      RaggedExchange first(plan.routes, RaggedRoutes::Way::out, permute_assignments(*assignments), overlap, site_);
      RaggedExchange second(plan.routes, RaggedRoutes::Way::out,
                            DispatchFormat<Gemm>::template pack<D, X>(permutations.permute_by_rank(*x), site_), overlap,
                            site_);
      if (overlap_work) overlap_work();
      assignments = first.wait();
      received = second.wait();
      permutations.by_expert = sort_by_expert<D, G>(*assignments, local_, counts->as<Slot>(), site_);
    } else {
      permutations.by_expert = sort_by_expert<D, G>(*assignments, local_, counts->as<Slot>(), site_);
      read_counts(*counts, *assignments, *x);
      if (overlap_work) overlap_work();
      received = DispatchFormat<Gemm>::template pack<D, X>(x, site_);
    }
    received = DispatchFormat<Gemm>::template unpack<D, X>(std::move(received), x->box.extent[x->box.dims - 1], site_);
    scales = local_matrix(rank_, dtype_of<G>, plan.expert_rows, 1, site_);
    Kernels<D>::for_each(rank_.queue(), GatherWeights{}, plan.expert_rows, scales->as<G>(),
                         assignments->as<const Assignment<G>>(), permutations.by_expert.slots());
  }

  DispatchPlan plan;
  TokenPermutations<D, X> permutations;
  // The tokens that this rank received, each once; and the routing weight of each of its experts' rows.
  Array received;
  Array scales;

 private:
  Index experts() const { return gate_up_.layout.extent[0]; }
  Index shards() const { return group_size(gate_up_.layout, shard_axes_); }

  // The rank that holds each shard of each expert, as RankKey takes them.
  Array owners() const {
    const RaggedRoutes& routes = plan.routes;
    std::vector<Slot> table(to_size(experts() * shards()), static_cast<Slot>(routes.members));
    for (Index m = 0; m < routes.members; ++m) {
      const Coordinate at = routes.member(m);
      const Box box = box_of(gate_up_.layout, at);
      const Index shard = index_in_group(gate_up_.layout, shard_axes_, at);
      for (Index e = box.offset[0]; box.count > 0 && e < box.offset[0] + box.extent[0]; ++e) {
        table[to_size(e * shards() + shard)] = static_cast<Slot>(m);
      }
    }
    Array on_device = slot_list(rank_, std::ssize(table), site_);
    rank_.queue().upload(dense_copy(std::ssize(table)), sizeof(Slot), reinterpret_cast<const std::byte*>(table.data()),
                         on_device->data);
    return on_device;
  }

  // Every rank gets every count, so that one host sync sizes both all-to-alls and the experts' GEMMs.
  void all_gather_counts(const TensorImpl& assignments, const TensorImpl& x) {
    const RaggedRoutes& routes = plan.routes;
    const Index width = assignments.box.extent[1] / 2;
    const Array own = allocate_bytes(*routes.mesh, (routes.members + experts() + 1) * Index{sizeof(Slot)}, site_);
    const Array table = owners();
    const RankKey<G> keys{assignments.as<const Assignment<G>>(), table->as<const Slot>(), width, shards(),
                          routes.members};
    permutations.by_rank =
        sort_slots<D>(rank_, assignments.box.extent[0], width * shards(), keys, routes.members, own->as<Slot>(), site_);
    sort_by_expert<D, G>(assignments, {0, experts()}, own->as<Slot>() + routes.members, site_);
    const Array all = gather_bytes(*own, routes.axes, mix_index(mix_layout(0, gate_up_.layout), width), site_);
    read_counts(*all, assignments, x);
  }

  // The one device-to-host sync. `table` is as SplitSizes takes it, and lists all experts if there is an all-to-all.
  void read_counts(const TensorImpl& table, const TensorImpl& assignments, const TensorImpl& x) {
    const Index sources = plan.routes.members;
    const Index members = plan.exchanges() ? sources : 0;
    constexpr Index lane_words = sizeof(RaggedLane) / sizeof(Index);
    const Array summary = local_matrix(rank_, DType::i64, 1, members * lane_words + local_.extent + 1, site_);
    Kernels<D>::for_each(rank_.queue(),
                         SplitSizes{table.as<const Slot>(), sources, table.box.count / sources, members,
                                    plan.routes.self, plan.exchanges() ? local_.offset : 0, local_.extent},
                         members + local_.extent + 1, summary->as<RaggedLane>(),
                         summary->as<Index>() + members * lane_words);
    std::vector<Index> host(to_size(summary->box.count));
    rank_.queue().download(summary->data, reinterpret_cast<std::byte*>(host.data()), summary->bytes());
    if (host.back() > 0) refuse(rank_.index(), site_, {rule::id_outside, {{Label::global, experts()}}}, {});

    plan.routes.lanes.resize(to_size(members));
    if (members > 0) __builtin_memcpy(plan.routes.lanes.data(), host.data(), to_size(members) * sizeof(RaggedLane));
    for (Index e = 0; e < local_.extent; ++e) plan.counts[to_size(e)] = host[to_size(members * lane_words + e)];
    if (!rank_.queue().holds_data()) assume_balanced(x, assignments.box.extent[1] / 2);
    for (const Index count : plan.counts) plan.expert_rows += count;
  }

  // For a dry run: tokens choose their experts at random.
  void assume_balanced(const TensorImpl& x, Index top_k) {
    const auto rounded = [](double rows) { return Index{__builtin_lround(rows)}; };
    const auto tokens_in = [](const Box& box) { return static_cast<double>(product(box.extent, 0, box.dims - 1)); };
    // The chance that a token chooses any of the experts in this piece of the weights.
    const auto chosen = [&](const Box& piece) {
      double missed = 1;
      for (Index j = 0; j < top_k && piece.count > 0; ++j) {
        missed *=
            static_cast<double>(max(experts() - piece.extent[0] - j, 0)) / static_cast<double>(max(experts() - j, 1));
      }
      return 1 - missed;
    };
    RaggedRoutes& routes = plan.routes;
    double tokens = 0;
    for (Index m = 0; m < routes.members; ++m) {
      const Coordinate at = routes.member(m);
      const double theirs = tokens_in(box_of(x.layout, x.mesh.coordinate_of_rank(routes.mesh->rank_at(at))));
      tokens += theirs;
      const Index sent = rounded(tokens_in(x.box) * chosen(box_of(gate_up_.layout, at)));
      const Index arriving = rounded(theirs * chosen(gate_up_.box));
      if (plan.exchanges()) routes.lanes[to_size(m)] = {sent, arriving, 0, 0, max(sent, arriving), 0};
    }
    const double share = tokens * static_cast<double>(top_k) / static_cast<double>(max(experts(), 1));
    for (Index e = 0; e < local_.extent; ++e) {
      const auto before = static_cast<double>(local_.offset + e);
      plan.counts[to_size(e)] = rounded(share * (before + 1)) - rounded(share * before);
    }
  }

  Array permute_assignments(const TensorImpl& assignments) const {
    const Index rows = plan.routes.arriving(RaggedRoutes::Way::back);
    const Index width = assignments.box.extent[1] / 2;
    Array out = local_matrix(rank_, dtype_of<G>, rows, 2 * width, site_);
    Kernels<D>::for_each(rank_.queue(), GatherAssignments{width}, rows * width, out->as<Assignment<G>>(),
                         assignments.as<const Assignment<G>>(), permutations.by_rank.rows());
    return out;
  }

  const TensorImpl& gate_up_;
  Rank& rank_;
  const CallSite& site_;
  Mask shard_axes_;
  // This rank's experts.
  Range local_;
};

}  // namespace typeshard::detail
