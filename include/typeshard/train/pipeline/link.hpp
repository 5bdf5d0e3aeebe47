// Point-to-point transfers between pipeline stages, and the gradient sum of weights that are tied across stages.
#pragma once

#include <cstddef>
#include <utility>
#include <vector>

#include "typeshard/autograd/engine.hpp"
#include "typeshard/runtime/data.hpp"
#include "typeshard/runtime/send_recv.hpp"
#include "typeshard/train/parameters.hpp"

namespace typeshard::detail::pipeline {

// One direction of an exchange: a send buffer or a newly allocated receive buffer. Both ranks pass the same tag.
struct P2pBuffer {
  Array array;
  Digest tag = 0;

  Digest digest() const { return array ? mix_layout(mix(array->mesh.digest(), tag), array->layout) : 0; }
  Index count() const { return array ? array->box.count : 0; }
};

// `pp_mesh` has only the pipeline axis, along which ranks hold the same piece. Either buffer may be empty.
[[gnu::noinline]] inline SendRecv start_exchange(const DeviceMesh& pp_mesh, Index peer, const P2pBuffer& out,
                                                 P2pBuffer in, const CallSite& site) {
  const Index self = pp_mesh.index() < peer ? 0 : 1;
  const FixedArray<Leg> legs(2);
  legs[to_size(self)] = {pp_mesh.rank().index(), 1 - self, out.count()};
  legs[to_size(1 - self)] = {pp_mesh.rank_at({{peer}}), self, in.count()};
  const P2pBuffer& first = self == 0 ? out : in;
  const P2pBuffer& second = self == 0 ? in : out;
  const Layout shown = replicated_over((first.array ? first : second).array->layout, pp_mesh);
  const Digest tag = mix(first.digest(), second.digest());
  return SendRecv(legs, self, {pp_mesh, shown, bit(0), tag}, out.array, std::move(in.array), site);
}

// A parameter of which several pipeline ranks have a copy.
struct TiedParameter {
  Ref<SharedHandle> held;
  // The pipeline ranks that have a copy, ascending. This rank is one of them.
  std::vector<Index> ranks;
  // Whether the copies have been found equal.
  mutable bool is_verified = false;

  const Array& handle() const { return held->handle; }
};

// Sums the gradients of tied parameters across stages. Gradients from earlier steps are already summed, so they are set
// aside for the length of this step.
class TiedGradients {
 public:
  TiedGradients(const DeviceMesh& pp_mesh, const std::vector<TiedParameter>& ties, const CallSite& site)
      : pp_mesh_(pp_mesh),
        ties_(ties),
        site_{"Pipeline::train, in which all stages that share a parameter must tie it, and freeze it alike,",
              site.where},
        earlier_(ties.size()) {
    for (std::size_t t = 0; t < ties_.size(); ++t) {
      if (autograd::GradNode* leaf = leaf_of(ties_[t])) earlier_[t] = std::move(leaf->gradient);
    }
  }
  TiedGradients(const TiedGradients&) = delete;

  // Restores the earlier gradients if the step failed.
  ~TiedGradients() {
    for (std::size_t t = 0; t < ties_.size(); ++t) {
      if (earlier_[t]) leaf_of(ties_[t])->gradient = std::move(earlier_[t]);
    }
  }

  // Every rank with a copy adds the same terms in the same order, so all get the same bits.
  void sum() {
    const autograd::Sums& sums = autograd::Engine::of(pp_mesh_.rank()).sums();
    for (std::size_t t = 0; t < ties_.size(); ++t) {
      autograd::GradNode* leaf = leaf_of(ties_[t]);
      if (pp_mesh_.rank().checks() || pp_mesh_.rank().queue().is_host() || !ties_[t].is_verified) verify(ties_[t]);
      if (leaf == nullptr) continue;
      if (pp_mesh_.rank().reproducible() != nullptr && ties_[t].ranks.size() > 1 &&
          Index(ties_[t].ranks.size()) + leaf->use_count > 3) {
        refuse_as_irreproducible(pp_mesh_.rank(), site_,
                                 "a parameter that is tied between ranks and used more than twice");
      }
      const Array own = autograd::gradient_of(autograd::stored(ties_[t].handle()), site_);
      leaf->gradient = {};
      Array total;
      Digest stages = 0;
      for (const Index peer : ties_[t].ranks) {
        stages = mix_index(stages, peer);
        total = sums.add(std::move(total), peer == pp_mesh_.index() ? own : exchange_with(own, peer), site_);
      }
      leaf->gradient = sums.add(std::move(earlier_[t]), total, site_);
      leaf->is_placeholder = false;
      leaf->tie = stages | 1U;
      leaf->first_tied_rank = pp_mesh_.rank_at({{ties_[t].ranks[0]}});
    }
  }

 private:
  // Null if the parameter is frozen.
  static autograd::GradNode* leaf_of(const TiedParameter& tie) {
    autograd::GradNode* origin = autograd::origin_of(*autograd::stored(tie.handle()));
    return origin != nullptr && origin->is_leaf() ? origin : nullptr;
  }

  Array exchange_with(const Array& own, Index peer) const {
    return start_exchange(pp_mesh_, peer, {own}, {allocate(own->mesh, own->layout, own->box, site_)}, site_).wait();
  }

  // Throws unless all copies are equal, and all or none are frozen. Exchanges digests, which is not counted as traffic.
  TYPESHARD_COLD void verify(const TiedParameter& tie) const {
    Rank& rank = pp_mesh_.rank();
    if (!rank.queue().holds_data()) return;
    const Traffic traffic = rank.traffic();
    const TensorImpl& value = *autograd::stored(tie.handle());
    const Digest own[] = {digest_of(value), leaf_of(tie) != nullptr ? 1U : 0U};
    const Array message = allocate(value.mesh, with_shape(value.mesh.grid().layout, DType::i64, {1, {2}}), site_);
    rank.queue().upload(dense_copy(2), sizeof(Digest), reinterpret_cast<const std::byte*>(own), message->data);
    for (const Index peer : tie.ranks) {
      if (peer == pp_mesh_.index()) continue;
      Digest other[2] = {};
      rank.queue().download(exchange_with(message, peer)->data, reinterpret_cast<std::byte*>(other), sizeof other);
      if (other[0] == own[0] && other[1] == own[1]) continue;
      fail_on(rank.index(), site_,
              other[0] != own[0]
                  ? "typeshard: the copies of a tied parameter differ; give them the same values"
                  : "typeshard: a tied parameter is frozen on only some of its stages; freeze all copies",
              join({describe(value.layout, value.mesh.names()), " differs on rank ", pp_mesh_.rank_at({{peer}})}));
    }
    rank.traffic() = traffic;
    tie.is_verified = true;
  }

  const DeviceMesh& pp_mesh_;
  const std::vector<TiedParameter>& ties_;
  CallSite site_;
  std::vector<Array> earlier_;
};

}  // namespace typeshard::detail::pipeline
