// Turns a planned route into this rank's transfers, on one mesh or between two views of the same ranks.
#pragma once

#include <cstddef>

#include "typeshard/comm/transport.hpp"
#include "typeshard/core/ref.hpp"
#include "typeshard/runtime/connected_peers.hpp"
#include "typeshard/runtime/device_mesh.hpp"
#include "typeshard/sharding/redistribution.hpp"

namespace typeshard::detail {

struct Stage {
  Transfer transfer;
  // The result buffer's box. If `pads`, the transfer does not cover it, so it is filled with the reduction's identity.
  Box box;
  bool pads = false;
  Index bytes_received = 0;
};

// A part of a redistribution, which travels by itself.
struct Chunk {
  // Part `index` of `count` along `dim`: of every source piece of an all-gather, or of every result of a reduction.
  // The buffers on the other side are whole.
  int dim = 0;
  Index index = 0, count = 0;
  // If `count` is 0, instead: the block of the whole tensor to which all the buffers are cut.
  Box window{};

  TYPESHARD_COLD Box of(Box box) const {
    if (count == 0) return intersect(box, window);
    const Index whole = box.extent[dim];
    box.offset[dim] += whole / count * index + min(index, whole % count);
    box.extent[dim] = whole / count + (index < whole % count ? 1 : 0);
    box.count = whole > 0 ? box.count / whole * box.extent[dim] : 0;
    return box;
  }

  Box of_source(const Box& box, Collective kind) const { return count > 0 && reduces(kind) ? box : of(box); }
  Box of_result(const Box& box, Collective kind) const { return count > 0 && !reduces(kind) ? box : of(box); }
};

// The members of one step. Across two views, `step.to` lies on `target`.
class StepMembers final : public MemberSource {
 public:
  TYPESHARD_COLD StepMembers(const DeviceMesh& source, const Step& step, const DeviceMesh* target,
                             const ConnectedPeers& component, const Chunk* chunk)
      : source_(source),
        target_(target),
        step_(step),
        chunk_(chunk != nullptr ? *chunk : Chunk{.window = whole_box(step.from)}),
        chosen_(to_size(component.size() < group_size(step.from, step.axes) ? component.size() : 0)),
        own_needed_(needed_at(source.coordinate())) {
    Index next = 0;
    for (int& index : chosen_) {
      index = static_cast<int>(component.next(next));
      next = index + 1;
    }
  }

  // This rank's index among the members.
  std::size_t self() const {
    const Index own = index_in_group(step_.from, step_.axes, source_.coordinate());
    std::size_t before = 0;
    for (const int index : chosen_) before += index < own ? 1 : 0;
    return chosen_.size() > 0 ? before : to_size(own);
  }

  [[gnu::noinline]] int rank(std::size_t i) const override { return source_.rank_at(coordinate(i)); }

  [[gnu::noinline]] Member member(std::size_t i) const override {
    const Coordinate at = coordinate(i);
    const Box held = chunk_.of_source(box_of(step_.from, at), step_.kind);
    return {source_.rank_at(at), held, needed_at(at), copy_between(held, own_needed_)};
  }

 private:
  Coordinate coordinate(std::size_t i) const {
    return group_member(step_.from, step_.axes, source_.coordinate(),
                        chosen_.size() > 0 ? chosen_[i] : static_cast<Index>(i));
  }

  // If the target view is Partial, the first rank along the Partial axes takes the whole value.
  [[gnu::noinline]] Box needed_at(const Coordinate& at) const {
    if (target_ == nullptr) return chunk_.of_result(needed_box(step_, at), step_.kind);
    const Coordinate there = target_->coordinate_of_rank(source_.rank_at(at));
    Box box = box_of(step_.to, there);
    if (index_in_group(step_.to, partial_axes(step_.to), there) != 0) box.count = 0;
    return box;
  }

  const DeviceMesh& source_;
  const DeviceMesh* target_;
  Step step_;
  Chunk chunk_;
  // The group indices of the ranks that take part; empty if all do.
  FixedArray<int> chosen_;
  Box own_needed_;
};

// This rank's transfers for one redistribution. No stages means that the result is the source.
class Schedule : public Counted {
 public:
  // Called through pointers, so that only a program with views, or with large meshes, compiles that code.
  struct Extras {
    void (Schedule::*cross_views)();
    decltype(&ConnectedPeers::narrow) narrow;
    bool stores_all_members;
    // Only within one mesh.
    const Chunk* chunk;
  };

  TYPESHARD_COLD Schedule(const DeviceMesh& source, const Layout& from, const DeviceMesh& target, const Layout& to,
                          const Extras& extras = {})
      : source_(source),
        target_(target),
        from_(from),
        to_(to),
        box_(box_of(to, target.coordinate())),
        stores_all_members_(extras.stores_all_members) {
    if (&source != &target) {
      (this->*extras.cross_views)();
      return;
    }
    const Route route = route_between(from, to);
    if (extras.chunk != nullptr) box_ = extras.chunk->of_result(box_, route.step[0].kind);
    for (int i = 0; i < route.count; ++i) {
      if (!keeps_piece(route.step[i], source.coordinate())) add(route.step[i], extras);
    }
  }

  bool serves(const DeviceMesh& source, const Layout& from, const DeviceMesh& target, const Layout& to) const {
    return &source == &source_ && &target == &target_ && from == from_ && to == to_;
  }

  int count() const { return count_; }
  const Stage& stage(int i) const { return stages_[i]; }
  const Box& box() const { return box_; }

 private:
  friend class ScheduleCache;

  // `box` is what the result buffer holds. Returns whether any member needs what it does not hold.
  TYPESHARD_COLD bool add_stage(const Step& step, const DeviceMesh* other_view, const ConnectedPeers& component,
                                const Box& box, const Chunk* chunk = nullptr) {
    Stage& stage = stages_[count_++];
    Transfer& transfer = stage.transfer;
    auto* members = new StepMembers(source_, step, other_view, component, chunk);
    const std::size_t self = members->self();
    const bool stores =
        stores_all_members_ || is_worth_storing(component.size(), static_cast<Index>(source_.order().size()));
    transfer = {step.kind, size_of(step.from.dtype), Members(members, to_size(component.size()), self, stores),
                static_cast<int>(self)};
    transfer.signature = mix_layout(mix_layout(mix(mix(1, source_.digest()), target_.digest()), from_), to_);
    if (chunk != nullptr)
      transfer.signature = mix_box(mix_index(transfer.signature, chunk->count), chunk->of(whole_box(to_)));
    transfer.continues = chunk != nullptr && chunk->index > 0;
    transfer.axes = step.axes;
    transfer.from = from_;
    transfer.to = to_;
    transfer.from_names = source_.names();
    transfer.to_names = target_.names();
    transfer.order = &source_.order();
    transfer.mesh = source_.digest();

    Index covered = 0;
    bool is_lacking = false;
    for (const Member& member : transfer.members) {
      transfer.group = mix_index(transfer.group, member.rank);
      covered += member.incoming.size();
      is_lacking = is_lacking || !contains(member.held, member.needed);
    }
    const Member& own = transfer.own();
    const Index received = reduces(step.kind)
                               ? elements_reduced(step.kind, own.needed.count, component.size(), transfer.self)
                               : covered - own.incoming.size();
    stage.box = box;
    stage.pads = covered < box.count && (chunk == nullptr || chunk->count == 0);
    stage.bytes_received = received * size_of(from_.dtype);
    return is_lacking;
  }

  TYPESHARD_COLD void add(const Step& step, const Extras& extras) {
    ConnectedPeers component(group_size(step.from, step.axes));
    if (step.kind == Collective::exchange && extras.narrow != nullptr) {
      (component.*extras.narrow)(source_, step.from, step.axes, source_, step.to);
    }
    const Box box = box_of(step.to, source_.coordinate());
    add_stage(step, nullptr, component, extras.chunk != nullptr ? extras.chunk->of_result(box, step.kind) : box,
              extras.chunk);
  }

  // Partial terms are reduced unless they are already valid terms in the target view.
  TYPESHARD_COLD void cross_views() {
    Layout from = without_trivial_axes(from_);
    const Layout to = without_trivial_axes(to_);
    if (const Mask pending = partial_axes(from); pending != 0) {
      if (terms_coincide(from, to)) return;
      const Step step = scatter_step(from, replicated_on(from, pending), pending);
      add(step, {});
      from = step.to;
    }
    const Mask axes = shard_axes(from);
    ConnectedPeers component(group_size(from, axes));
    component.narrow(source_, from, axes, target_, to);
    if (add_stage({Collective::exchange, axes, from, to}, &target_, component, box_)) return;
    const Stage& stage = stages_[--count_];
    add_stage({Collective::none, 0, from, to}, &target_, ConnectedPeers(1), box_);
    if (!stage.pads && stage.transfer.own().held.count == box_.count) --count_;
  }

  // Whether every rank keeps its box, and shares it with the same ranks as before.
  TYPESHARD_COLD bool terms_coincide(const Layout& from, const Layout& to) const {
    const Mask before = partial_axes(from);
    const Mask after = partial_axes(to);
    if (reduction_of(from) != reduction_of(to) || group_size(from, before) != group_size(to, after)) return false;
    for (Index i = 0; i < source_.size(); ++i) {
      const Coordinate at = coordinate_of(from.size, from.axes, i);
      const int rank = source_.rank_at(at);
      const int leader = source_.rank_at(group_member(from, before, at, 0));
      const Coordinate there = target_.coordinate_of_rank(rank);
      if (!coincide(box_of(from, at), box_of(to, there)) ||
          target_.copy_of_rank(rank) != target_.copy_of_rank(leader) ||
          index_in_group(to, ~after, there) != index_in_group(to, ~after, target_.coordinate_of_rank(leader))) {
        return false;
      }
    }
    return true;
  }

  const DeviceMesh& source_;
  const DeviceMesh& target_;
  Layout from_;
  Layout to_;
  Box box_;
  bool stores_all_members_;
  int count_ = 0;
  Stage stages_[2];
};

// A set-associative LRU cache, so that run-time sizes cannot make it grow without bound.
class ScheduleCache {
 public:
  void allow_views() { extras_.cross_views = &Schedule::cross_views; }
  // All ranks of a launch call this before their first transfer, or none does.
  void allow_circles() { extras_.narrow = &ConnectedPeers::narrow; }
  // For one rank per process, where a list of all ranks takes little memory and saves time.
  void store_all_members() { extras_.stores_all_members = true; }

  // A chunk is large enough to repay its schedule, so those are not kept.
  TYPESHARD_COLD Ref<Schedule> of_chunk(const DeviceMesh& mesh, const Layout& from, const Layout& to,
                                        const Chunk& chunk) const {
    Schedule::Extras extras = extras_;
    extras.chunk = &chunk;
    return Ref<Schedule>(new Schedule(mesh, from, mesh, to, extras));
  }

  // The reference lasts until the next call.
  Schedule& find(const DeviceMesh& source, const Layout& from, const DeviceMesh& target, const Layout& to) {
    Ref<Schedule>* ways = entries_ + ways_per_set * set_of(from, to);
    std::size_t found = 0;
    while (found < ways_per_set && !(ways[found] && ways[found]->serves(source, from, target, to))) ++found;
    if (found == ways_per_set) ways[--found] = Ref<Schedule>(new Schedule(source, from, target, to, extras_));
    for (; found > 0; --found) ways[found].swap(ways[found - 1]);
    return *ways[0];
  }

 private:
  // `from` and `to` have the same shape. Every collective runs this, so it is cheaper than a full digest.
  static std::size_t set_of(const Layout& from, const Layout& to) {
    auto key = static_cast<Digest>(from.dtype);
    for (int d = 0; d < from.dims; ++d) key = key * 1021 + to_size(from.extent[d]);
    for (const Layout* layout : {&from, &to}) {
      for (int a = 0; a < layout->axes; ++a) {
        key = key * 31 + static_cast<Digest>(layout->placement[a].kind) + 3 * to_size(layout->placement[a].dim);
      }
    }
    return mix(0, key) % sets;
  }

  static constexpr std::size_t sets = 64;
  static constexpr std::size_t ways_per_set = 4;
  Schedule::Extras extras_{};
  Ref<Schedule> entries_[sets * ways_per_set];
};

}  // namespace typeshard::detail
