// Point-to-point transfers: each member of a group sends one piece to at most one other, round a ring or to a peer.
#pragma once

#include <utility>
#include <vector>

#include "typeshard/core/fixed_array.hpp"
#include "typeshard/runtime/op_scope.hpp"

namespace typeshard::detail {

// What one member of a group does. No two members send to the same one.
struct Leg {
  int rank = 0;  // in the launch
  // The member that gets its `count` elements, which may be none.
  Index to = 0;
  Index count = 0;
};

// What the members of a passage must agree on besides its legs, and what a failure says of it.
struct MessageTag {
  const DeviceMesh& mesh;
  // Of the whole tensor whose pieces travel.
  const Layout& layout;
  Mask axes = 0;
  Digest purpose = 0;
};

// A started transfer, which counts as one collective of the group. It keeps its buffers, and waits rather than let go
// of them early.
class SendRecv {
 public:
  SendRecv() = default;

  // Every member gives the same legs, of which ours is `legs[self]`. `sent` is empty if we send nothing, and `received`
  // if nothing comes; otherwise it is new, and has room for exactly what does. `computed`, if given, stands for
  // the legs once the transfer has started.
  [[gnu::noinline]] SendRecv(const FixedArray<Leg>& legs, Index self, const MessageTag& cargo, const Array& sent,
                             Array received, const CallSite& site, Ref<MemberSource> computed = {})
      : state_(new State(cargo.mesh.rank(), std::move(received))) {
    State& state = *state_;
    Rank& rank = *state.rank;
    plan(state.transfer, legs, self, cargo, std::move(computed));
    if (const Index bytes = rank.transport().scratch_bytes(state.transfer); bytes > 0) {
      state.workspace = make_storage(rank, bytes, site);
    }
    if (sent) state.source = sent->storage;
    Call call{&state.transfer, sent ? sent->data : nullptr, state.result ? state.result->data : nullptr};
    call.signature = state.transfer.signature + cargo.purpose;
    call.site = site;
    if (state.workspace) call.workspace = state.workspace->block.data;
    OpScope::sign(call, rank);
    state.ticket = rank.transport().start(call, Overlap::with_compute);
    if (sent && state.ticket != 0) state.source->reader = state.ticket;
    rank.traffic().collectives += 1;
    rank.traffic().bytes_received += state.transfer.own().needed.count * state.transfer.element_size;
  }

  bool is_pending() const { return static_cast<bool>(state_); }

  // Returns `received`, which work queued from now on may read.
  Array wait() {
    const Ref<State> state = std::move(state_);
    state->rank->transport().wait(std::exchange(state->ticket, 0));
    return std::move(state->result);
  }

 private:
  struct State : Counted {
    State(Rank& owner, Array received) : rank(Ref<Rank>::share(owner)), result(std::move(received)) {}
    State(const State&) = delete;
    State& operator=(const State&) = delete;
    // A failure is not lost here: the transport throws it again at the next collective.
    TYPESHARD_COLD ~State() {
      try {
        if (ticket != 0 && rank->is_current()) rank->transport().wait(ticket);
      } catch (...) {  // NOLINT(bugprone-empty-catch)
      }
    }

    Ref<Rank> rank;
    Transfer transfer;
    Ref<Storage> source;
    Ref<Storage> workspace;
    Array result;
    Ticket ticket = 0;
  };

  // To a transport, the pieces lie end to end in one vector, of which each member needs another's part.
  TYPESHARD_COLD static Members members_of(const FixedArray<Leg>& legs, Index self) {
    std::vector<Member> members(legs.size());
    for (Member& member : members) member.needed = Box{1};
    Index offset = 0;
    for (std::size_t m = 0; m < legs.size(); offset += legs[m++].count) {
      const Leg& leg = legs[m];
      members[m].rank = leg.rank;
      members[m].held = Box{1, leg.count, {offset}, {leg.count}};
      if (leg.count > 0) members[to_size(leg.to)].needed = members[m].held;
    }
    for (Member& member : members) member.incoming = copy_between(member.held, members[to_size(self)].needed);
    return members;
  }

  TYPESHARD_COLD static void plan(Transfer& transfer, const FixedArray<Leg>& legs, Index self, const MessageTag& cargo,
                                  Ref<MemberSource> computed) {
    transfer = {Collective::exchange, size_of(cargo.layout.dtype),
                computed ? Members(computed.release(), legs.size(), to_size(self), false) : members_of(legs, self)};
    transfer.self = static_cast<int>(self);
    transfer.signature = mix_layout(mix_text(0, "passage"), cargo.layout);
    for (const Leg& leg : legs) {
      transfer.group = mix_index(transfer.group, leg.rank);
      transfer.signature = mix_index(mix_index(transfer.signature, leg.to), leg.count);
    }
    transfer.axes = cargo.axes;
    transfer.from = transfer.to = cargo.layout;
    transfer.from_names = transfer.to_names = cargo.mesh.names();
  }

  Ref<State> state_;
};

// The ranks that differ from this one only along `axes`. Pieces go from each member to the next, and from the last to
// the first.
class Ring {
 public:
  Ring(const DeviceMesh& mesh, Mask axes)
      : mesh_(mesh),
        axes_(axes),
        size_(group_size(mesh.grid().layout, axes)),
        self_(index_in_group(mesh.grid().layout, axes, mesh.coordinate())) {}

  Index size() const { return size_; }

  // Starts to pass on `piece`, which has come `hops` hops from its owner. What arrives has come one more, and has its
  // owner's box. The ring has two or more members.
  [[gnu::noinline]] SendRecv shift(const Array& piece, Index hops, Digest purpose, const CallSite& site) const {
    const Layout& layout = piece->layout;
    const FixedArray<Leg> legs(to_size(size_));
    for (Index m = 0; m < size_; ++m) {
      legs[to_size(m)] = {mesh_.rank_at(member(m)), (m + 1) % size_, box_of(layout, member(m - hops)).count};
    }
    Array next = allocate(mesh_, layout, box_of(layout, member(self_ - hops - 1)), site);
    const bool stores = is_worth_storing(size_, static_cast<Index>(mesh_.order().size()));
    Ref<MemberSource> computed(stores ? nullptr : new Shift(mesh_, axes_, layout, hops));
    return SendRecv(legs, self_, {mesh_, layout, axes_, purpose}, piece, std::move(next), site, std::move(computed));
  }

 private:
  class Shift final : public MemberSource {
   public:
    Shift(const DeviceMesh& mesh, Mask axes, const Layout& layout, Index hops)
        : mesh_(mesh), axes_(axes), layout_(layout), hops_(hops), room_(box_of(layout, {}).count) {}

    int rank(std::size_t i) const override { return mesh_.rank_at(Ring(mesh_, axes_).member(static_cast<Index>(i))); }

    Member member(std::size_t i) const override {
      const Ring ring(mesh_, axes_);
      const auto m = static_cast<Index>(i);
      const Box held = piece_at(ring, m);
      return {rank(i), held, piece_at(ring, m - 1), copy_between(held, piece_at(ring, ring.self_ - 1))};
    }

   private:
    // In one vector, which has room for the largest piece for each member.
    Box piece_at(const Ring& ring, Index m) const {
      const Index count = box_of(layout_, ring.member(m - hops_)).count;
      return {1, count, {(m + ring.size_) % ring.size_ * room_}, {count}};
    }

    const DeviceMesh& mesh_;
    Mask axes_;
    Layout layout_;
    Index hops_;
    Index room_;
  };

  Coordinate member(Index index) const {
    return group_member(mesh_.grid().layout, axes_, mesh_.coordinate(), (index % size_ + size_) % size_);
  }

  const DeviceMesh& mesh_;
  Mask axes_;
  Index size_;
  Index self_;
};

}  // namespace typeshard::detail
