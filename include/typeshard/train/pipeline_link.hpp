// Transfers between the ranks along a pipeline's axis, which hold the same piece of their stages' tensors.
#pragma once

#include <cstddef>
#include <utility>
#include <vector>

#include "typeshard/autograd/engine.hpp"
#include "typeshard/runtime/data.hpp"
#include "typeshard/runtime/passage.hpp"

namespace typeshard::detail::pipeline {

// One direction of an exchange. Both ranks give the same label for it; the array is the sender's, or new room.
struct Parcel {
  Array array;
  Index label = 0;

  Digest digest() const { return array ? mix_layout(mix_index(array->mesh.digest(), label), array->layout) : 0; }
  Index count() const { return array ? array->box.count : 0; }
};

// `line` has the one axis. Either parcel may be empty.
[[gnu::noinline]] inline Passage start_exchange(const Arrangement& line, Index peer, const Parcel& out, Parcel in,
                                                const Site& site) {
  const Index self = line.index() < peer ? 0 : 1;
  const FixedArray<Leg> legs(2);
  legs[to_size(self)] = {line.rank().index(), 1 - self, out.count()};
  legs[to_size(1 - self)] = {line.rank_at({{peer}}), self, in.count()};
  const Parcel& first = self == 0 ? out : in;
  const Parcel& second = self == 0 ? in : out;
  const Layout shown = replicated_over((first.array ? first : second).array->layout, line);
  const Digest purpose = mix(first.digest(), second.digest());
  return Passage(legs, self, {line, shown, bit(0), purpose}, out.array, std::move(in.array), site);
}

// A parameter of which several ranks along the line have a copy.
struct Tie {
  Array handle;
  // Ascending, and this rank among them.
  std::vector<Index> holders;
};

// Keeps earlier steps' gradients, which are sums already, out of this step's.
class TiedGradients {
 public:
  TiedGradients(const Arrangement& line, const std::vector<Tie>& ties, const Site& site)
      : line_(line), ties_(ties), site_(site), earlier_(ties.size()) {
    for (std::size_t t = 0; t < ties_.size(); ++t) {
      if (autograd::Step* leaf = leaf_of(ties_[t])) earlier_[t] = std::move(leaf->gradient);
    }
  }
  TiedGradients(const TiedGradients&) = delete;
  TiedGradients& operator=(const TiedGradients&) = delete;

  // After a failure, the earlier gradients are back.
  ~TiedGradients() {
    for (std::size_t t = 0; t < ties_.size(); ++t) {
      if (earlier_[t]) leaf_of(ties_[t])->gradient = std::move(earlier_[t]);
    }
  }

  // Every holder adds the same terms in the same order, so all get the same bits.
  void sum() {
    const autograd::Sums& sums = autograd::Engine::of(line_.rank()).sums();
    for (std::size_t t = 0; t < ties_.size(); ++t) {
      autograd::Step* leaf = leaf_of(ties_[t]);
      if (leaf == nullptr) continue;
      if (line_.rank().checks()) verify(ties_[t]);
      const Array own = autograd::gradient_of(autograd::stored(ties_[t].handle), site_);
      leaf->gradient = {};
      Array total = std::move(earlier_[t]);
      for (const Index holder : ties_[t].holders) {
        total = sums.add(std::move(total), holder == line_.index() ? own : swapped(own, holder), site_);
      }
      leaf->gradient = std::move(total);
      leaf->is_blank = false;
    }
  }

 private:
  // Null if the parameter is frozen.
  static autograd::Step* leaf_of(const Tie& tie) {
    autograd::Step* origin = autograd::origin_of(*autograd::stored(tie.handle));
    return origin != nullptr && origin->is_leaf() ? origin : nullptr;
  }

  Array swapped(const Array& own, Index peer) const {
    return start_exchange(line_, peer, {own}, {allocate(own->mesh, own->layout, own->box, site_)}, site_).wait();
  }

  // Not counted as traffic.
  TYPESHARD_COLD void verify(const Tie& tie) const {
    Rank& rank = line_.rank();
    const Traffic traffic = rank.traffic();
    const Array& own = autograd::stored(tie.handle);
    for (const Index holder : tie.holders) {
      if (holder == line_.index() || digest_of(*swapped(own, holder)) == digest_of(*own)) continue;
      fail_on(rank.index(), site_, "typeshard: the copies of a tied parameter differ; give them the same values",
              join({describe(own->layout, own->mesh.names()), " differs on rank ", line_.rank_at({{holder}})}));
    }
    rank.traffic() = traffic;
  }

  const Arrangement& line_;
  const std::vector<Tie>& ties_;
  Site site_;
  std::vector<Array> earlier_;
};

}  // namespace typeshard::detail::pipeline
