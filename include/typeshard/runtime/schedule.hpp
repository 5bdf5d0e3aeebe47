// Turns a planned route into this rank's transfers, on one mesh or between two views of the same ranks.
#pragma once

#include <vector>

#include "typeshard/core/ref.hpp"
#include "typeshard/plan/redistribution.hpp"
#include "typeshard/runtime/arrangement.hpp"
#include "typeshard/runtime/circle.hpp"
#include "typeshard/transport/transport.hpp"

namespace typeshard::detail {

struct Stage {
  Transfer transfer;
  // What the result buffer holds. Where the transfer does not cover it, it is padded with the identity.
  Box box;
  bool pads = false;
  Index bytes_received = 0;
};

// No stages means that the result is the source.
class Schedule : public Counted {
 public:
  // Code that only a program with views, or with large meshes, has compiled.
  struct Extras {
    void (Schedule::*cross_views)();
    decltype(&Circle::narrow) narrow;
  };

  TYPESHARD_LEAN_COLD Schedule(const Arrangement& source, const Layout& from, const Arrangement& target,
                               const Layout& to, const Extras& extras = {})
      : source_(source), target_(target), from_(from), to_(to), box_(box_of(to, target.coordinate())) {
    if (&source != &target) {
      (this->*extras.cross_views)();
      return;
    }
    const Route route = route_between(from, to);
    for (int i = 0; i < route.count; ++i) {
      if (!keeps_piece(route.step[i], source.coordinate())) add(route.step[i], extras);
    }
  }

  bool serves(const Arrangement& source, const Layout& from, const Arrangement& target, const Layout& to) const {
    return &source == &source_ && &target == &target_ && from == from_ && to == to_;
  }

  int count() const { return count_; }
  const Stage& stage(int i) const { return stages_[i]; }
  const Box& box() const { return box_; }

 private:
  friend class ScheduleCache;

  // A stage whose members know what they hold, and not yet what they need.
  TYPESHARD_LEAN_COLD Stage& open_stage(Collective kind, const Layout& held, Mask axes, const Circle& circle) {
    Stage& stage = stages_[count_++];
    Transfer& transfer = stage.transfer;
    transfer = {kind, size_of(held.dtype), std::vector<Member>(to_size(circle.size()))};
    const Index self = index_in_group(held, axes, source_.coordinate());
    Index i = -1;
    for (Member& member : transfer.members) {
      i = circle.next(i + 1);
      transfer.self += i < self ? 1 : 0;
      const Coordinate at = group_member(held, axes, source_.coordinate(), i);
      member.rank = source_.rank_at(at);
      member.held = box_of(held, at);
      transfer.group = mix_index(transfer.group, member.rank);
    }
    transfer.signature = mix_layout(mix_layout(mix(mix(1, source_.digest()), target_.digest()), from_), to_);
    transfer.axes = axes;
    transfer.from = from_;
    transfer.to = to_;
    transfer.from_names = source_.names();
    transfer.to_names = target_.names();
    transfer.order = &source_.order();
    transfer.mesh = source_.digest();
    return stage;
  }

  // Returns the number of elements that come from other members.
  TYPESHARD_LEAN_COLD static Index close_stage(Stage& stage, const Box& box) {
    Transfer& transfer = stage.transfer;
    Index covered = 0;
    for (Member& member : transfer.members) {
      member.incoming = copy_between(member.held, transfer.own().needed);
      covered += member.incoming.size();
    }
    stage.box = box;
    stage.pads = covered < box.count;
    return covered - transfer.own().incoming.size();
  }

  TYPESHARD_LEAN_COLD void add(const Step& step, const Extras& extras) {
    const Coordinate& self = source_.coordinate();
    Circle circle(group_size(step.from, step.axes));
    if (step.kind == Collective::exchange && extras.narrow != nullptr) {
      (circle.*extras.narrow)(source_, step.from, step.axes, source_, step.to);
    }
    Stage& stage = open_stage(step.kind, step.from, step.axes, circle);
    const Transfer& transfer = stage.transfer;
    for (Member& member : stage.transfer.members)
      member.needed = needed_box(step, source_.coordinate_of_rank(member.rank));
    Index received = close_stage(stage, box_of(step.to, self));
    if (reduces(step.kind))
      received = elements_reduced(step.kind, transfer.own().needed.count, circle.size(), transfer.self);
    stage.bytes_received = received * size_of(from_.dtype);
  }

  // Terms that do not carry over as they are get reduced, and the first rank along a Partial axis takes the value.
  TYPESHARD_LEAN_COLD void cross_views() {
    Layout from = without_trivial_axes(from_);
    const Layout to = without_trivial_axes(to_);
    if (const Mask pending = partial_axes(from); pending != 0) {
      if (terms_coincide(from, to)) return;
      const Step step = scatter_step(from, replicated_on(from, pending), pending);
      add(step, {});
      from = step.to;
    }
    const Mask axes = shard_axes(from);
    Circle circle(group_size(from, axes));
    circle.narrow(source_, from, axes, target_, to);
    Stage* stage = &open_stage(Collective::exchange, from, axes, circle);
    if (!set_needs(*stage, to)) {
      --count_;
      stage = &open_stage(Collective::none, from, 0, Circle(1));
      set_needs(*stage, to);
    }
    stage->bytes_received = close_stage(*stage, box_) * size_of(from_.dtype);
    if (stage->transfer.kind == Collective::none && !stage->pads && stage->transfer.own().held.count == box_.count) {
      --count_;
    }
  }

  // Returns whether any member needs what it does not hold.
  TYPESHARD_LEAN_COLD bool set_needs(Stage& stage, const Layout& to) const {
    bool lacking = false;
    for (Member& member : stage.transfer.members) {
      const Coordinate at = target_.coordinate_of_rank(member.rank);
      member.needed = box_of(to, at);
      if (index_in_group(to, partial_axes(to), at) != 0) member.needed.count = 0;
      lacking = lacking || !contains(member.held, member.needed);
    }
    return lacking;
  }

  // Whether every rank keeps its box, and shares it with the same ranks as before.
  TYPESHARD_LEAN_COLD bool terms_coincide(const Layout& from, const Layout& to) const {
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

  const Arrangement& source_;
  const Arrangement& target_;
  Layout from_;
  Layout to_;
  Box box_;
  int count_ = 0;
  Stage stages_[2];
};

// Keeps the most recently used few of each hash, so that run-time sizes cannot make it grow without bound.
class ScheduleCache {
 public:
  void allow_views() { extras_.cross_views = &Schedule::cross_views; }
  // All ranks of a launch call this before their first transfer, or none does.
  void allow_circles() { extras_.narrow = &Circle::narrow; }

  // The reference lasts until the next call.
  Schedule& find(const Arrangement& source, const Layout& from, const Arrangement& target, const Layout& to) {
    Ref<Schedule>* ways = entries_ + ways_per_set * set_of(from, to);
    std::size_t found = 0;
    while (found < ways_per_set && !(ways[found] && ways[found]->serves(source, from, target, to))) ++found;
    if (found == ways_per_set) ways[--found] = Ref<Schedule>(new Schedule(source, from, target, to, extras_));
    for (; found > 0; --found) ways[found].swap(ways[found - 1]);
    return *ways[0];
  }

 private:
  // The two have one shape. This is on the path of every collective, so it is cheaper than a full digest.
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
