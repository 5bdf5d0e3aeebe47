// A mesh at run time: how all the ranks of a launch are arranged into copies of it, and where this rank is.
#pragma once

#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "typeshard/core/error.hpp"
#include "typeshard/core/hash.hpp"
#include "typeshard/core/ref.hpp"
#include "typeshard/layout/box.hpp"
#include "typeshard/layout/describe.hpp"

namespace typeshard::detail {

class Rank;

// A mesh's axis names and sizes. For a mesh type, sizes may be `dyn`.
struct Grid {
  Layout layout;  // of a replicated scalar
  AxisNames names;
};

// The launch's ranks in one view's order, and the inverse permutation.
struct RankOrder : Counted {
  // `listed` has one copy of a mesh of `size` ranks after another, each row-major. The copies are sorted by their first
  // ranks, so that two ways to reach one view give the same DeviceMesh.
  TYPESHARD_COLD RankOrder(const std::vector<int>& listed, Index size) : ranks(listed), position(listed) {
    invert();
    for (std::size_t first = 0, next = 0; first < listed.size(); ++first) {
      if (position[first] % size != 0) continue;
      for (Index i = 0; i < size; ++i) ranks[next++] = listed[to_size(position[first] + i)];
    }
    invert();
    digest = mix_bytes(0, ranks.data(), static_cast<Index>(ranks.size() * sizeof(int)));
  }

  void invert() {
    for (std::size_t p = 0; p < ranks.size(); ++p) position[to_size(ranks[p])] = static_cast<int>(p);
  }

  std::vector<int> ranks;
  std::vector<int> position;
  Digest digest = 0;
  Ref<RankOrder> next_shared;
};

// Interns RankOrders, so that the threads of a launch share one instance of each.
class SharedOrders {
 public:
  TYPESHARD_COLD Ref<RankOrder> share(Ref<RankOrder> order) {
    const std::lock_guard lock(mutex_);
    for (RankOrder* known = first_.get(); known != nullptr; known = known->next_shared.get()) {
      if (known->digest == order->digest) return Ref<RankOrder>::share(*known);
    }
    order->next_shared = std::move(first_);
    return first_ = std::move(order);
  }

 private:
  std::mutex mutex_;
  Ref<RankOrder> first_;
};

// Dropping an axis leaves one copy of the mesh for each of its coordinates. Knowing all of them lets a rank work out
// what any other needs when a tensor moves between two views.
class DeviceMesh {
 public:
  TYPESHARD_COLD DeviceMesh(Rank& rank, int self, const Grid& grid, Ref<RankOrder> order)
      : rank_(rank), grid_(grid), size_(group_size(grid.layout, ~Mask{0})), shared_(std::move(order)) {
    index_ = position_[to_size(self)] % size_;
    first_ = position_[to_size(self)] - index_;
    coordinate_ = coordinate_of_rank(self);
    digest_ = mix_splits(shared_->digest, grid.layout);
    for (int a = 0; a < grid.layout.axes; ++a)
      digest_ = mix_text(mix_index(digest_, grid.layout.size[a]), grid.names.at[a]);
  }

  Rank& rank() const { return rank_; }
  const Grid& grid() const { return grid_; }
  const AxisNames& names() const { return grid_.names; }
  Index size() const { return size_; }
  Index index() const { return index_; }
  const Coordinate& coordinate() const { return coordinate_; }
  const std::vector<int>& order() const { return order_; }
  // The same on every rank.
  Digest digest() const { return digest_; }

  // Numbers the tensors made on this mesh from each rank's own data, such as by from_local.
  Index count_source_of_pieces() const { return local_sources_++; }

  // The global rank at `at` in this rank's copy of the mesh.
  int rank_at(const Coordinate& at) const {
    return order_[to_size(first_ + index_in_group(grid_.layout, ~Mask{0}, at))];
  }

  // The coordinate of any global rank within its own copy of the mesh.
  Coordinate coordinate_of_rank(int rank) const {
    return coordinate_of(grid_.layout.size, grid_.layout.axes, position_[to_size(rank)] % size_);
  }

  Index copy_of_rank(int rank) const { return position_[to_size(rank)] / size_; }

  // Whether each copy of this mesh lies within one copy of `outer`. Every backward pass asks, so a yes is cached.
  bool lies_within(const DeviceMesh& outer) const {
    if (this == &outer || size_ > outer.size_) return this == &outer;
    for (std::size_t i = 0; i < order_.size() && outer_ != &outer; ++i) {
      if (outer.copy_of_rank(order_[i]) != outer.copy_of_rank(order_[i - i % to_size(size_)])) return false;
    }
    outer_ = &outer;
    return true;
  }

  // The rank order of the submesh that keeps `axes`, in that order.
  TYPESHARD_COLD std::vector<int> order_along(const int* axes, int count) const {
    Mask dropped = ~Mask{0};
    Index kept_size = 1;
    for (int i = 0; i < count; ++i) {
      dropped &= ~bit(axes[i]);
      kept_size *= grid_.layout.size[axes[i]];
    }
    std::vector<int> order = order_;
    for (const int rank : order_) {
      const Coordinate at = coordinate_of_rank(rank);
      Index index = 0;
      for (int i = 0; i < count; ++i) index = index * grid_.layout.size[axes[i]] + at.at[axes[i]];
      order[to_size(copy_of_rank(rank) * size_ + index_in_group(grid_.layout, dropped, at) * kept_size + index)] = rank;
    }
    return order;
  }

  // (dp: 2, tp: 3) of ranks 0, 1, 2, 3, 4, 5
  TYPESHARD_COLD std::string describe() const {
    constexpr Index shown = 16;
    std::string out = describe_sizes(grid_.layout, names());
    for (Index i = 0; i < min(size_, shown); ++i)
      append(out, {i > 0 ? ", " : " of ranks ", order_[to_size(first_ + i)]});
    if (size_ > shown) append(out, {", ..."});
    return out;
  }

 private:
  Rank& rank_;
  Grid grid_;
  Ref<Erased> splits_ = keep_alive(grid_.layout.splits);
  Index size_;
  Ref<RankOrder> shared_;
  const std::vector<int>& order_ = shared_->ranks;
  const std::vector<int>& position_ = shared_->position;
  Index index_ = 0;
  Index first_ = 0;
  Coordinate coordinate_;
  Digest digest_ = 0;
  mutable const DeviceMesh* outer_ = nullptr;
  mutable Index local_sources_ = 0;
};

}  // namespace typeshard::detail
