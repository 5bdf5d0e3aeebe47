// Finds the part of a large group that one rank's exchange involves, without looking at the other members.
#pragma once

#include <cstdint>

#include "typeshard/core/fixed_array.hpp"
#include "typeshard/runtime/device_mesh.hpp"

namespace typeshard::detail {

// A rank's connected component in the graph of who sends to whom. Components are disjoint and all members of one find
// the same set, so each can exchange as its own group. Members are numbered by their index in the group over `axes`.
class ConnectedPeers {
 public:
  // Up to this size, synchronising the whole group costs less than a communicator for each component.
  static constexpr Index small_group = 64;

  // Starts as the whole group.
  explicit ConnectedPeers(Index members) : group_(members), size_(members) {}

  // Finds the component for the exchange from `from` on `source` to `to` on `target`. Keeps the whole group if the
  // search would take longer than listing everyone. All ranks estimate that from member 0, so all decide alike.
  TYPESHARD_COLD void narrow(const DeviceMesh& source, const Layout& from, Mask axes, const DeviceMesh& target,
                             const Layout& to) {
    if (group_ <= small_group) return;
    Search search{*this, source, target, from, to, axes};
    visited_.grow_to(to_size(group_ / 64 + 1));
    size_ = 0;
    search.steps_left = group_;
    search.add_peers(0);
    const bool is_cheap = search.steps_left >= 0 && size_ * (group_ - search.steps_left) <= 16 * group_;
    for (Index i = 0; i < size_; ++i) visited_[found_[to_size(i)] / 64] = 0;
    size_ = is_cheap ? 0 : group_;
    if (!is_cheap) return;
    search.steps_left = max_elements;
    add(index_in_group(from, axes, source.coordinate()));
    for (Index i = 0; i < size_ && size_ < group_; ++i) search.add_peers(static_cast<Index>(found_[to_size(i)]));
  }

  Index size() const { return size_; }

  // The first member of the component at or after `index`, which must exist.
  Index next(Index index) const {
    if (size_ == group_) return index;
    std::uint64_t rest = visited_[to_size(index / 64)] >> (index % 64);
    for (; rest == 0; rest = visited_[to_size(index / 64)]) index += 64 - index % 64;
    return index + __builtin_ctzll(rest);
  }

 private:
  struct Search {
    ConnectedPeers& component;
    const DeviceMesh &source, &target;
    const Layout &from, &to;
    Mask axes;
    Index steps_left = 0;
    // The search is for pieces of `*side` that overlap `box`; only coordinates along `free` vary.
    const Layout* side = nullptr;
    Mask free = 0;
    Box box{};
    Coordinate at{};

    TYPESHARD_COLD void add_peers(Index member) {
      const Coordinate own = group_member(from, axes, source.coordinate(), member);
      side = &from;
      free = axes;
      box = box_of(to, target.coordinate_of_rank(source.rank_at(own)));
      at = own;
      if (box.count > 0) descend(0, 0, {0, from.extent[0]});
      side = &to;
      free = &source == &target ? axes : ~Mask{0};
      box = box_of(from, own);
      at = &source == &target ? own : Coordinate{};
      if (box.count > 0) descend(0, 0, {0, from.extent[0]});
    }

    // `range` is the part of dimension d selected by the first `level` axes that shard it. It overlaps `box`.
    TYPESHARD_COLD void descend(int d, int level, Range range) {
      if (d == side->dims) return add_replicas();
      const Chain chain = chain_of(*side, d);
      if (level == chain.length) return descend(d + 1, 0, {0, d + 1 < side->dims ? side->extent[d + 1] : 0});
      const int a = chain.axis[level];
      const auto piece = [&](Index index) { return piece_along(*side, a, range, index); };
      Index first = has(free, a) ? 0 : at.at[a];
      const Index end = has(free, a) ? side->size[a] : first + 1;
      // Bisects for the first piece that ends past the start of `box`.
      for (Index last = end; first < last;) {
        const Index middle = (first + last) / 2;
        const Range part = piece(middle);
        if (part.offset + part.extent > box.offset[d]) {
          last = middle;
        } else {
          first = middle + 1;
        }
      }
      for (; first < end && steps_left >= 0; ++first) {
        const Range part = piece(first);
        if (part.offset >= min(box.offset[d] + box.extent[d], range.offset + range.extent)) break;
        at.at[a] = first;
        if (part.extent > 0) descend(d, level + 1, part);
      }
    }

    // Adds the group's members that hold the piece at `at`. In another view, every copy of the mesh holds that piece.
    void add_replicas() {
      const DeviceMesh& view = side == &from ? source : target;
      const Mask replicas = free & ~shard_axes(*side);
      const Index each = group_size(*side, replicas);
      const Index copies = &view == &source ? 1 : static_cast<Index>(view.order().size()) / view.size();
      const int self = source.rank_at(source.coordinate());
      for (Index i = 0; i < copies * each && --steps_left >= 0; ++i) {
        const Index copy = &view == &source ? source.copy_of_rank(self) : i / each;
        const Index place = index_in_group(*side, ~Mask{0}, group_member(*side, replicas, at, i % each));
        const int rank = view.order()[to_size(copy * view.size() + place)];
        const Index member = index_in_group(from, axes, source.coordinate_of_rank(rank));
        if (source.rank_at(group_member(from, axes, source.coordinate(), member)) == rank) component.add(member);
      }
    }
  };

  TYPESHARD_COLD void add(Index member) {
    std::uint64_t& word = visited_[to_size(member / 64)];
    const std::uint64_t flag = std::uint64_t{1} << (member % 64);
    if ((word & flag) != 0) return;
    word |= flag;
    if (to_size(size_) == found_.size()) found_.grow_to(2 * found_.size() + 16);
    found_[to_size(size_++)] = to_size(member);
  }

  Index group_;
  Index size_;
  // A bit for each member of the group, and the members of the component in the order found.
  FixedArray<std::uint64_t> visited_;
  FixedArray<std::uint64_t> found_;
};

}  // namespace typeshard::detail
