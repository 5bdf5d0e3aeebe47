// Transfers between the ranks along a pipeline's axis, which hold the same piece of their stages' tensors.
#pragma once

#include <cstddef>
#include <utility>
#include <vector>

#include "typeshard/autograd/engine.hpp"
#include "typeshard/runtime/data.hpp"
#include "typeshard/runtime/send_recv.hpp"
#include "typeshard/train/parameters.hpp"

namespace typeshard::detail::pipeline {

// One direction of an exchange. Both ranks give the same label for it; the array is the sender's, or new room.
struct P2pBuffer {
  Array array;
  Index label = 0;

  Digest digest() const { return array ? mix_layout(mix_index(array->mesh.digest(), label), array->layout) : 0; }
  Index count() const { return array ? array->box.count : 0; }
};

// `line` has the one axis. Either parcel may be empty.
[[gnu::noinline]] inline SendRecv start_exchange(const DeviceMesh& line, Index peer, const P2pBuffer& out, P2pBuffer in,
                                                 const CallSite& site) {
  const Index self = line.index() < peer ? 0 : 1;
  const FixedArray<Leg> legs(2);
  legs[to_size(self)] = {line.rank().index(), 1 - self, out.count()};
  legs[to_size(1 - self)] = {line.rank_at({{peer}}), self, in.count()};
  const P2pBuffer& first = self == 0 ? out : in;
  const P2pBuffer& second = self == 0 ? in : out;
  const Layout shown = replicated_over((first.array ? first : second).array->layout, line);
  const Digest purpose = mix(first.digest(), second.digest());
  return SendRecv(legs, self, {line, shown, bit(0), purpose}, out.array, std::move(in.array), site);
}

// A parameter of which several ranks along the line have a copy.
struct Tie {
  Ref<HeldHandle> held;
  // Ascending, and this rank among them.
  std::vector<Index> holders;
  // Whether the copies have been found equal.
  mutable bool is_verified = false;

  const Array& handle() const { return held->handle; }
};

// Keeps earlier steps' gradients, which are sums already, out of this step's.
class TiedGradients {
 public:
  TiedGradients(const DeviceMesh& line, const std::vector<Tie>& ties, const CallSite& site)
      : line_(line),
        ties_(ties),
        site_{"Pipeline::train, in which all stages that share a parameter must tie it, and freeze it alike,",
              site.where},
        earlier_(ties.size()) {
    for (std::size_t t = 0; t < ties_.size(); ++t) {
      if (autograd::GradNode* leaf = leaf_of(ties_[t])) earlier_[t] = std::move(leaf->gradient);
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
      autograd::GradNode* leaf = leaf_of(ties_[t]);
      if (line_.rank().checks() || line_.rank().queue().is_host() || !ties_[t].is_verified) verify(ties_[t]);
      if (leaf == nullptr) continue;
      const Array own = autograd::gradient_of(autograd::stored(ties_[t].handle()), site_);
      leaf->gradient = {};
      Array total = std::move(earlier_[t]);
      Digest stages = 0;
      for (const Index holder : ties_[t].holders) {
        stages = mix_index(stages, holder);
        total = sums.add(std::move(total), holder == line_.index() ? own : swapped(own, holder), site_);
      }
      leaf->gradient = std::move(total);
      leaf->is_blank = false;
      leaf->tie = stages | 1U;
      leaf->first_tied_rank = line_.rank_at({{ties_[t].holders[0]}});
    }
  }

 private:
  // Null if the parameter is frozen.
  static autograd::GradNode* leaf_of(const Tie& tie) {
    autograd::GradNode* origin = autograd::origin_of(*autograd::stored(tie.handle()));
    return origin != nullptr && origin->is_leaf() ? origin : nullptr;
  }

  Array swapped(const Array& own, Index peer) const {
    return start_exchange(line_, peer, {own}, {allocate(own->mesh, own->layout, own->box, site_)}, site_).wait();
  }

  // Swaps digests of the pieces, which is not counted as traffic.
  TYPESHARD_COLD void verify(const Tie& tie) const {
    Rank& rank = line_.rank();
    if (!rank.queue().holds_data()) return;
    const Traffic traffic = rank.traffic();
    const TensorImpl& value = *autograd::stored(tie.handle());
    const Digest own[] = {digest_of(value), leaf_of(tie) != nullptr ? 1U : 0U};
    const Array message = allocate(value.mesh, with_shape(value.mesh.grid().layout, DType::i64, {1, {2}}), site_);
    rank.queue().upload(dense_copy(2), sizeof(Digest), reinterpret_cast<const std::byte*>(own), message->data);
    for (const Index holder : tie.holders) {
      if (holder == line_.index()) continue;
      Digest other[2] = {};
      rank.queue().download(swapped(message, holder)->data, reinterpret_cast<std::byte*>(other), sizeof other);
      if (other[0] == own[0] && other[1] == own[1]) continue;
      fail_on(rank.index(), site_,
              other[0] != own[0]
                  ? "typeshard: the copies of a tied parameter differ; give them the same values"
                  : "typeshard: a tied parameter is frozen on only some of its stages; freeze all copies",
              join({describe(value.layout, value.mesh.names()), " differs on rank ", line_.rank_at({{holder}})}));
    }
    rank.traffic() = traffic;
    tie.is_verified = true;
  }

  const DeviceMesh& line_;
  const std::vector<Tie>& ties_;
  CallSite site_;
  std::vector<Array> earlier_;
};

}  // namespace typeshard::detail::pipeline
