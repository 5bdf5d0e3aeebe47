// Takes a rank's tokens to the experts that they have chosen, and brings back the sums of what those made of them.
#pragma once

#include <utility>
#include <vector>

#include "typeshard/moe/rules.hpp"
#include "typeshard/moe/slots.hpp"
#include "typeshard/runtime/ragged.hpp"

namespace typeshard::detail {

// Work that needs no result of the exchange, to be done while that is under way.
struct OverlapWork {
  void (*function)(void* state) = nullptr;
  void* state = nullptr;

  void operator()() const {
    if (function != nullptr) function(state);
  }
};

// Rows of tokens as they travel to experts that multiply with `Gemm`, and rows of `length` as those get them.
template <class Gemm>
struct Wire {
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

// The two orders that take tokens to experts' rows. A token has one place in `by_member` for each rank that it goes
// to, and what arrives has one in `by_expert` for each of its experts there. `by_member` is empty if none travels.
template <Device D, Floating X>
struct Paths {
  using G = Wide<X>;
  using Way = RaggedRoutes::Way;

  const DispatchPlan& plan;
  SlotOrder by_member;
  SlotOrder by_expert;
  const CallSite& site;

  Array outgoing(const TensorImpl& tokens) const {
    return spread<D, X>(by_member, plan.routes.arriving(Way::back), tokens, site);
  }

  Array send(const Array& tokens) const {
    return plan.exchanges() ? exchange_rows(plan.routes, Way::out, outgoing(*tokens), site) : tokens;
  }

  Array to_experts(const TensorImpl& arrived) const { return spread<D, X>(by_expert, plan.expert_rows, arrived, site); }

  // One row for each token, summed on each rank and then over the ranks, both in the order of its choices.
  Array from_experts(const TensorImpl& rows) const { return send_back<X>(collect<D, X>(by_expert, rows, site)); }

  // One value for each choice.
  Array weights_from_experts(const TensorImpl& values) const {
    const Index rows = by_expert.source_rows();
    const Array each = sum_rows<D, G>(values, 1, by_expert.places(), rows * by_expert.width(), 1, site);
    const Layout layout{dtype_of<G>, 2, 0, {rows, by_expert.width()}};
    return send_back<G>(alias(*each, each->mesh, layout, whole_box(layout)));
  }

 private:
  template <Floating T>
  Array send_back(Array rows) const {
    if (!plan.exchanges()) return rows;
    return collect<D, T>(by_member, *exchange_rows(plan.routes, Way::back, std::move(rows), site), site);
  }
};

// Counts, sorts and exchanges. The ranks along `axes` of the weights' mesh hold different tokens and different weights.
template <Device D, Floating X>
class Dispatch {
  using G = Wide<X>;
  using Choice = routing::Choice<G>;

 public:
  Dispatch(const TensorImpl& gate_up, int feature_dim, Mask axes, const CallSite& site)
      : plan{RaggedRoutes(gate_up.mesh, axes), std::vector<Index>(to_size(gate_up.box.extent[0]))},
        paths{plan, {}, {}, site},
        gate_up_(gate_up),
        rank_(gate_up.rank()),
        site_(site),
        part_axes_(axes & axes_splitting(gate_up.layout, bit(feature_dim))),
        // A rank that has none of its experts' features gets no tokens.
        held_{gate_up.box.offset[0], gate_up.box.count > 0 ? gate_up.box.extent[0] : 0} {}
  Dispatch(const Dispatch&) = delete;
  Dispatch& operator=(const Dispatch&) = delete;

  // Tokens take their form on the wire even if none travels, so that experts see the same values on any mesh.
  template <class Gemm>
  [[gnu::noinline]] void run(const Array& x, const TensorImpl& ids, const TensorImpl& weights,
                             const OverlapWork& overlap_work) {
    Array choices = pack_choices<D, G>(ids, &weights, experts(), site_);
    const Array counts = slot_list(rank_, held_.extent + 1, site_);
    if (plan.exchanges()) {
      count_for_all(*choices);
      // Handing a transfer to another thread pays only if this one has something to do.
      const Overlap overlap = overlap_work.function != nullptr ? Overlap::with_compute : Overlap::none;
      RaggedExchange first(plan.routes, RaggedRoutes::Way::out, outgoing_choices(*choices), overlap, site_);
      RaggedExchange second(plan.routes, RaggedRoutes::Way::out,
                            Wire<Gemm>::template pack<D, X>(paths.outgoing(*x), site_), overlap, site_);
      overlap_work();
      choices = first.wait();
      arrived = second.wait();
      paths.by_expert = sort_by_expert<D, G>(*choices, held_, counts->as<Slot>(), site_);
    } else {
      paths.by_expert = sort_by_expert<D, G>(*choices, held_, counts->as<Slot>(), site_);
      read_counts(*counts, *choices);
      overlap_work();
      arrived = Wire<Gemm>::template pack<D, X>(x, site_);
    }
    arrived = Wire<Gemm>::template unpack<D, X>(std::move(arrived), x->box.extent[x->box.dims - 1], site_);
    scales = local_matrix(rank_, dtype_of<G>, plan.expert_rows, 1, site_);
    Kernels<D>::for_each(
        rank_.queue(), routing::GatherWeights<G>{choices->as<const Choice>(), paths.by_expert.slots(), scales->as<G>()},
        plan.expert_rows);
  }

  DispatchPlan plan;
  Paths<D, X> paths;
  // The tokens that came to this rank, each once; and the weight of each of its experts' rows.
  Array arrived;
  Array scales;

 private:
  Index experts() const { return gate_up_.layout.extent[0]; }
  Index parts() const { return group_size(gate_up_.layout, part_axes_); }

  // As routing::MemberKeys takes them.
  Array owners() const {
    const RaggedRoutes& routes = plan.routes;
    std::vector<Slot> table(to_size(experts() * parts()), static_cast<Slot>(routes.members));
    for (Index m = 0; m < routes.members; ++m) {
      const Coordinate at = routes.member(m);
      const Box box = box_of(gate_up_.layout, at);
      const Index part = index_in_group(gate_up_.layout, part_axes_, at);
      for (Index e = box.offset[0]; box.count > 0 && e < box.offset[0] + box.extent[0]; ++e) {
        table[to_size(e * parts() + part)] = static_cast<Slot>(m);
      }
    }
    Array on_device = slot_list(rank_, std::ssize(table), site_);
    rank_.queue().upload(dense_copy(std::ssize(table)), sizeof(Slot), reinterpret_cast<const std::byte*>(table.data()),
                         on_device->data);
    return on_device;
  }

  // Every member gets every count, so that one wait sizes the exchange, both ways, and the experts' products.
  void count_for_all(const TensorImpl& choices) {
    const RaggedRoutes& routes = plan.routes;
    const Index width = choices.box.extent[1] / 2;
    const Array own = allocate_bytes(*routes.mesh, (routes.members + experts() + 1) * Index{sizeof(Slot)}, site_);
    const Array table = owners();
    const routing::MemberKeys<G> keys{
        choices.as<const Choice>(), table->as<const Slot>(), width, parts(), routes.members, nullptr};
    paths.by_member =
        sort_slots<D>(rank_, choices.box.extent[0], width * parts(), keys, routes.members, own->as<Slot>(), site_);
    sort_by_expert<D, G>(choices, {0, experts()}, own->as<Slot>() + routes.members, site_);
    const Array all = gather_bytes(*own, routes.axes, mix_index(mix_layout(0, gate_up_.layout), width), site_);
    read_counts(*all, choices);
  }

  // The host's one read of the device. `table` is as routing::Tally takes it, and lists all experts if tokens travel.
  void read_counts(const TensorImpl& table, const TensorImpl& choices) {
    const Index sources = plan.routes.members;
    const Index members = plan.exchanges() ? sources : 0;
    constexpr Index lane_words = sizeof(RaggedLane) / sizeof(Index);
    const Array summary = local_matrix(rank_, DType::i64, 1, members * lane_words + held_.extent + 1, site_);
    Kernels<D>::for_each(rank_.queue(),
                         routing::Tally{table.as<const Slot>(), sources, table.box.count / sources, members,
                                        plan.routes.self, plan.exchanges() ? held_.offset : 0, held_.extent,
                                        summary->as<RaggedLane>(), summary->as<Index>() + members * lane_words},
                         members + held_.extent + 1);
    std::vector<Index> host(to_size(summary->box.count));
    rank_.queue().download(summary->data, reinterpret_cast<std::byte*>(host.data()), summary->bytes());
    if (host.back() > 0) refuse(rank_.index(), site_, {rule::id_outside, {{Label::global, experts()}}}, {});

    plan.routes.lanes.resize(to_size(members));
    if (members > 0) __builtin_memcpy(plan.routes.lanes.data(), host.data(), to_size(members) * sizeof(RaggedLane));
    for (Index e = 0; e < held_.extent; ++e) plan.counts[to_size(e)] = host[to_size(members * lane_words + e)];
    if (!rank_.queue().holds_data()) assume_even(choices.box.extent[0], choices.box.extent[1] / 2);
    for (const Index count : plan.counts) plan.expert_rows += count;
  }

  // For a device that only counts: every rank has as many tokens as this one, and they choose their experts at random.
  void assume_even(Index tokens, Index choices) {
    const auto all = static_cast<double>(max(experts(), 1));
    const auto rounded = [](double rows) { return Index{__builtin_lround(rows)}; };
    const double share = static_cast<double>(tokens * choices * plan.routes.members) / all;
    for (Index e = 0; e < held_.extent; ++e) {
      const auto before = static_cast<double>(held_.offset + e);
      plan.counts[to_size(e)] = rounded(share * (before + 1)) - rounded(share * before);
    }
    double missed = 1;
    for (Index j = 0; j < choices; ++j) {
      missed *= static_cast<double>(max(experts() - held_.extent - j, 0)) / static_cast<double>(max(experts() - j, 1));
    }
    const Index rows = rounded(static_cast<double>(tokens) * (1 - missed));
    for (RaggedLane& lane : plan.routes.lanes) lane = {rows, rows, 0, 0, rows, 0};
  }

  Array outgoing_choices(const TensorImpl& choices) const {
    const Index rows = plan.routes.arriving(RaggedRoutes::Way::back);
    const Index width = choices.box.extent[1] / 2;
    Array out = local_matrix(rank_, dtype_of<G>, rows, 2 * width, site_);
    Kernels<D>::for_each(
        rank_.queue(),
        routing::GatherChoices<G>{choices.as<const Choice>(), paths.by_member.rows(), width, out->as<Choice>()},
        rows * width);
    return out;
  }

  const TensorImpl& gate_up_;
  Rank& rank_;
  const CallSite& site_;
  Mask part_axes_;
  Range held_;
};

}  // namespace typeshard::detail
