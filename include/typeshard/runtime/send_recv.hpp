// Point-to-point transfers: each member of a group sends one piece to at most one other, round a ring or to a peer.
#pragma once

#include <utility>
#include <vector>

#include "typeshard/core/fixed_array.hpp"
#include "typeshard/runtime/op_scope.hpp"

namespace typeshard::detail {

// A transfer that has been started, with the buffers that it keeps alive. The destructor waits for completion.
struct PendingTransfer : Counted {
  PendingTransfer(Rank& owner, Array received) : rank(Ref<Rank>::share(owner)), result(std::move(received)) {}
  TYPESHARD_COLD ~PendingTransfer() {
    if (ticket != 0 && rank->is_current()) rank->transport().wait_noexcept(ticket);
  }

  // `call` is for `transfer`, and counts as one collective.
  void start(const Call& call, Overlap overlap, Index elements_received) {
    ticket = rank->transport().start(call, overlap);
    rank->traffic().collectives += 1;
    rank->traffic().bytes_received += elements_received * transfer.element_size;
  }

  Array wait() {
    rank->transport().wait(std::exchange(ticket, 0));
    source = {};
    return std::move(result);
  }

  Ref<Rank> rank;
  Transfer transfer;
  Ref<Storage> source;
  Ref<Storage> workspace;
  Array result;
  Ticket ticket = 0;
};

// One member's send. No two members send to the same one.
struct Leg {
  int rank = 0;  // global
  // The destination member, which gets `count` elements, possibly 0.
  Index to = 0;
  Index count = 0;
};

// What the members of a SendRecv must agree on besides its ops. Error messages describe it.
struct MessageTag {
  const DeviceMesh& mesh;
  // Of the global tensor whose pieces are sent.
  const Layout& layout;
  Mask axes = 0;
  Digest purpose = 0;
};

// A batch of asynchronous sends and receives, as PyTorch's batch_isend_irecv. Counts as one collective of the group and
// owns its buffers; the destructor waits for completion.
class SendRecv {
 public:
  SendRecv() = default;

  // Every member passes the same `ops`; this rank's is `ops[self]`. `sent` is empty if we send nothing, and `received`
  // if nothing arrives; otherwise it is newly allocated, of exactly the incoming size. `computed`, if given, supplies
  // the members on demand instead of a stored list.
  [[gnu::noinline]] SendRecv(const FixedArray<Leg>& ops, Index self, const MessageTag& tag, const Array& sent,
                             Array received, const CallSite& site, Ref<MemberSource> computed = {})
      : state_(new PendingTransfer(tag.mesh.rank(), std::move(received))) {
    PendingTransfer& state = *state_;
    Rank& rank = *state.rank;
    plan(state.transfer, ops, self, tag, std::move(computed));
    if (const Index bytes = rank.transport().scratch_bytes(state.transfer); bytes > 0) {
      state.workspace = make_storage(rank, bytes, site);
    }
    if (sent) state.source = sent->storage;
    Call call{&state.transfer, sent ? sent->data : nullptr, state.result ? state.result->data : nullptr};
    call.signature = state.transfer.signature + tag.purpose;
    call.site = site;
    if (state.workspace) call.workspace = state.workspace->block.data;
    OpScope::sign(call, rank);
    state.start(call, Overlap::with_compute, state.transfer.own().needed.count);
    if (sent && state.ticket != 0) state.source->reader = state.ticket;
  }

  bool is_pending() const { return static_cast<bool>(state_); }

  // Returns `received`, which work queued from now on may read.
  Array wait() { return std::exchange(state_, {})->wait(); }

 private:
  // The transport sees the pieces concatenated in one vector, of which each member needs another member's part.
  TYPESHARD_COLD static Members members_of(const FixedArray<Leg>& ops, Index self) {
    std::vector<Member> members(ops.size());
    for (Member& member : members) member.needed = Box{1};
    Index offset = 0;
    for (std::size_t m = 0; m < ops.size(); offset += ops[m++].count) {
      const Leg& send = ops[m];
      members[m].rank = send.rank;
      members[m].held = Box{1, send.count, {offset}, {send.count}};
      if (send.count > 0) members[to_size(send.to)].needed = members[m].held;
    }
    for (Member& member : members) member.incoming = copy_between(member.held, members[to_size(self)].needed);
    return members;
  }

  TYPESHARD_COLD static void plan(Transfer& transfer, const FixedArray<Leg>& ops, Index self, const MessageTag& tag,
                                  Ref<MemberSource> computed) {
    transfer = {Collective::exchange, size_of(tag.layout.dtype),
                computed ? Members(computed.release(), ops.size(), to_size(self), false) : members_of(ops, self)};
    transfer.self = static_cast<int>(self);
    transfer.signature = mix_layout(mix_text(0, "send_recv"), tag.layout);
    for (const Leg& send : ops) {
      transfer.group = mix_index(transfer.group, send.rank);
      transfer.signature = mix_index(mix_index(transfer.signature, send.to), send.count);
    }
    transfer.axes = tag.axes;
    transfer.from = transfer.to = tag.layout;
    transfer.from_names = transfer.to_names = tag.mesh.names();
  }

  Ref<PendingTransfer> state_;
};

// This rank's group over `axes`, as a ring: pieces go from each member to the next, and from the last to the first.
class Ring {
 public:
  Ring(const DeviceMesh& mesh, Mask axes)
      : mesh_(mesh),
        axes_(axes),
        size_(group_size(mesh.grid().layout, axes)),
        self_(index_in_group(mesh.grid().layout, axes, mesh.coordinate())) {}

  Index size() const { return size_; }

  // Starts sending `piece`, which is `hops` hops from its owner, to the next member. The piece that arrives is one hop
  // further from its own owner, and has that owner's box. The ring has two or more members.
  [[gnu::noinline]] SendRecv shift(const Array& piece, Index hops, Digest purpose, const CallSite& site) const {
    const Layout& layout = piece->layout;
    const FixedArray<Leg> ops(to_size(size_));
    for (Index m = 0; m < size_; ++m) {
      ops[to_size(m)] = {mesh_.rank_at(member(m)), (m + 1) % size_, box_of(layout, member(m - hops)).count};
    }
    Array next = allocate(mesh_, layout, box_of(layout, member(self_ - hops - 1)), site);
    const bool stores = is_worth_storing(size_, static_cast<Index>(mesh_.order().size()));
    Ref<MemberSource> computed(stores ? nullptr : new Shift(mesh_, axes_, layout, hops));
    return SendRecv(ops, self_, {mesh_, layout, axes_, purpose}, piece, std::move(next), site, std::move(computed));
  }

 private:
  class Shift final : public MemberSource {
   public:
    Shift(const DeviceMesh& mesh, Mask axes, const Layout& layout, Index hops)
        : mesh_(mesh), axes_(axes), layout_(layout), hops_(hops), slot_size_(largest_box(layout).count) {}

    int rank(std::size_t i) const override { return mesh_.rank_at(Ring(mesh_, axes_).member(static_cast<Index>(i))); }

    Member member(std::size_t i) const override {
      const Ring ring(mesh_, axes_);
      const auto m = static_cast<Index>(i);
      const Box held = piece_at(ring, m);
      return {rank(i), held, piece_at(ring, m - 1), copy_between(held, piece_at(ring, ring.self_ - 1))};
    }

   private:
    // Member m's box in a vector that has a slot of the largest piece's size for each member.
    Box piece_at(const Ring& ring, Index m) const {
      const Index count = box_of(layout_, ring.member(m - hops_)).count;
      return {1, count, {(m + ring.size_) % ring.size_ * slot_size_}, {count}};
    }

    const DeviceMesh& mesh_;
    Mask axes_;
    Layout layout_;
    Index hops_;
    Index slot_size_;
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
