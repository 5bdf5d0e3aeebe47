// A batch of point-to-point messages in which each rank has neighbours of its own, as MPI_Neighbor_alltoallw.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "typeshard/runtime/op_scope.hpp"

namespace typeshard::detail {

// Collects this rank's messages within its group over `axes`. Two ranks add those between them in the same order.
class MessageList {
 public:
  MessageList(const DeviceMesh& mesh, Mask axes)
      : mesh_(mesh), axes_(axes), self_(index_in_group(mesh.grid().layout, axes, mesh.coordinate())) {}

  // Each copy goes from the sender's source into the receiver's result. One to this rank itself is only received.
  void send(const Coordinate& to, const Copy& copy) {
    if (index_of(to) != to_size(self_) && copy.size() > 0) sends_.push_back({index_of(to), copy});
  }
  void receive(const Coordinate& from, const Copy& copy) {
    if (copy.size() == 0 || (index_of(from) == to_size(self_) && fuse_with_last(copy))) return;
    receives_.push_back({index_of(from), copy});
  }

  // GPUs need one communicator for the whole group, although data passes only between neighbours.
  TYPESHARD_COLD Transfer transfer(const Layout& layout, Digest purpose, Index longest,
                                   std::string arguments = {}) const {
    const Layout& grid = mesh_.grid().layout;
    const bool lists_all = !mesh_.rank().queue().is_host();
    const FixedArray<Counts> counts(to_size(group_size(grid, axes_)));
    for (const Message& message : sends_) counts[message.member].add(message, 0);
    for (const Message& message : receives_) counts[message.member].add(message, 1);

    Transfer transfer{Collective::exchange, size_of(layout.dtype), {}};
    transfer.group = lists_all ? 0 : mix(mix_text(mesh_.digest(), "neighbors"), axes_);
    std::vector<Member> members;
    std::size_t listed[2] = {};
    for (Index i = 0; i < group_size(grid, axes_); ++i) {
      Counts& own = counts[to_size(i)];
      if (!lists_all && i != self_ && own.messages[0] + own.messages[1] == 0) continue;
      if (i == self_) transfer.self = static_cast<int>(members.size());
      own.member = members.size();
      members.push_back({mesh_.rank_at(group_member(grid, axes_, mesh_.coordinate(), i)), Box{}, Box{},
                         dense_copy(own.elements[1]), Range{0, own.elements[0]}});
      if (lists_all) transfer.group = mix_index(transfer.group, members.back().rank);
      for (int side = 0; side < 2; ++side) listed[side] += std::exchange(own.messages[side], listed[side]);
    }
    // A counting sort, which is stable. `messages` is by now where each member's start.
    auto* sorted = new Messages(sends_.size(), receives_.size());
    transfer.message_list = Ref<Erased>(sorted);
    for (const auto& [i, copy] : sends_) sorted->sends[counts[i].messages[0]++] = {counts[i].member, copy};
    for (const auto& [i, copy] : receives_) sorted->receives[counts[i].messages[1]++] = {counts[i].member, copy};
    sorted->longest = longest;
    sorted->arguments = std::move(arguments);

    transfer.members = std::move(members);
    transfer.signature = mix(mix_layout(mesh_.digest(), layout), purpose);
    transfer.axes = axes_;
    transfer.from = transfer.to = layout;
    transfer.from_names = transfer.to_names = mesh_.names();
    return transfer;
  }

 private:
  using Message = Messages::Message;

  // Of one rank of the group: what we send to it, and what we receive from it.
  struct Counts {
    std::size_t messages[2];
    Index elements[2];
    std::size_t member;

    void add(const Message& message, int side) {
      ++messages[side];
      elements[side] += message.copy.size();
    }
  };

  // On the host, two local copies with the same loops run as one: the two ends of a row's halo share cache lines.
  bool fuse_with_last(const Copy& copy) {
    if (!mesh_.rank().queue().is_host() || receives_.empty() || receives_.back().member != to_size(self_)) return false;
    Copy& last = receives_.back().copy;
    bool fuses = last.dims == copy.dims && copy.dims < max_dims && copy.offset[1] > last.offset[1];
    for (int d = 0; fuses && d < copy.dims; ++d) {
      fuses = last.count[d] == copy.count[d] && last.stride[d][0] == copy.stride[d][0] &&
              last.stride[d][1] == copy.stride[d][1];
    }
    if (fuses) last.nest(2, {copy.offset[0] - last.offset[0], copy.offset[1] - last.offset[1]});
    return fuses;
  }

  std::size_t index_of(const Coordinate& at) const { return to_size(index_in_group(mesh_.grid().layout, axes_, at)); }

  const DeviceMesh& mesh_;
  Mask axes_;
  Index self_;
  std::vector<Message> sends_;
  std::vector<Message> receives_;
};

// A planned exchange, which can run any number of times, one after another. It counts as one collective of the group,
// but on the host a rank waits only for its neighbours. The destructor waits for completion.
class NeighborExchange {
 public:
  NeighborExchange(Rank& rank, Transfer transfer) : rank_(rank), transfer_(std::move(transfer)) {}
  NeighborExchange(const NeighborExchange&) = delete;
  ~NeighborExchange() {
    if (ticket_ != 0 && rank_.is_current()) rank_.transport().wait_noexcept(ticket_);
  }

  // Neighbours compare the `lineage` of the tensor whose data moves.
  [[gnu::noinline]] Ticket start(const std::byte* source, std::byte* result, const Lineage& lineage, Overlap overlap,
                                 const CallSite& site) {
    Queue& queue = rank_.queue();
    if (group_size(transfer_.from, transfer_.axes) == 1) {
      for (const auto& message : transfer_.messages()->receives) {
        queue.copy(message.copy, transfer_.element_size, source, result);
      }
      return 0;
    }
    Call call{&transfer_, source, result, nullptr, transfer_.signature, site};
    if (queue.is_host()) {
      const Digests& own = lineage.digests;
      call.lineage = {static_cast<std::uint32_t>(own.by_line >> 32U), static_cast<std::uint32_t>(own.by_order >> 32U)};
    } else {
      if (!workspace_) workspace_ = make_storage(rank_, rank_.transport().scratch_bytes(transfer_), site);
      call.workspace = workspace_->block.data;
      const OpScope scope(rank_, lineage);
      OpScope::sign(call, rank_);
    }
    ticket_ = rank_.transport().start(call, overlap);
    rank_.traffic().collectives += 1;
    rank_.traffic().bytes_received += bytes_received_;
    return ticket_;
  }

  void wait() { rank_.transport().wait(std::exchange(ticket_, 0)); }

  void run(const std::byte* source, std::byte* result, const Lineage& lineage, const CallSite& site) {
    start(source, result, lineage, Overlap::none, site);
    wait();
  }

 private:
  Rank& rank_;
  Transfer transfer_;
  Index bytes_received_ = bytes_received_by(transfer_);
  Ref<Storage> workspace_;
  Ticket ticket_ = 0;
};

}  // namespace typeshard::detail
