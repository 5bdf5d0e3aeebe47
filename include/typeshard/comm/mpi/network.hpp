// Communication between hosts through MPI: the check that ranks agree, and their data, in messages of bounded size.
#pragma once

#include <algorithm>
#include <bit>
#include <climits>
#include <cstddef>
#include <map>
#include <vector>

#include "typeshard/comm/host_transport.hpp"
#include "typeshard/comm/mpi/deadlock.hpp"
#include "typeshard/comm/mpi/node_groups.hpp"
#include "typeshard/comm/mpi/stream.hpp"

namespace typeshard::detail::mpi {

// The send or receive buffer of one step: a message for each rank of a group, back to back.
class PackedMessages {
 public:
  void clear() {
    counts_.clear();
    offsets_.clear();
    total_ = 0;
  }

  void add(Index bytes) {
    counts_.push_back(static_cast<int>(bytes));
    offsets_.push_back(static_cast<int>(total_));
    total_ += bytes;
    // Never empty, since MPI refuses two buffers at one address.
    if (bytes_.size() <= to_size(total_)) bytes_.resize(to_size(total_ + 1));
  }

  // Valid once all messages have been added.
  std::byte* at(std::size_t i) { return bytes_.data() + offsets_[i]; }
  const int* counts() const { return counts_.data(); }
  const int* offsets() const { return offsets_.data(); }

 private:
  std::vector<std::byte> bytes_;
  std::vector<int> counts_;
  std::vector<int> offsets_;
  Index total_ = 0;
};

// Every call is non-blocking, so that a failure or a timeout can end the wait. A collective cannot be cancelled, so
// MPI is given only this object's buffers, which are kept after a failure, and never a tensor's.
class Network {
 public:
  Network(MPI_Comm comm, DeadlockDetector& detector, Index step_bytes)
      : comm_(comm), detector_(detector), step_bytes_(step_bytes), received_(to_size(count_ranks(comm))) {}

  PackedMessages& out() { return out_; }
  PackedMessages& in() { return in_; }

  // The most elements of `size` bytes that each of `messages` may have in one step.
  Index chunk_elements(std::size_t messages, Index size) const {
    return max(step_bytes_ / size / static_cast<Index>(messages), 1);
  }

  // A dissemination barrier, of log2(size) messages, that also checks that the whole group has made this call. On a
  // mismatch MPI's own collectives would hang or overrun a buffer, and could not say who is missing.
  void agree(const Call& call, const ProcessGroup& group) {
    const std::size_t size = group.size();
    vote_ = {call.transfer->group, call.signature, 1, call.lineage, {}};
    for (std::size_t step = 1; step < size; step *= 2) {
      const int to = group.ranks[(group.self + step) % size];
      const int from = group.ranks[(group.self + size - step) % size];
      check(MPI_Irecv(&other_vote_, sizeof(Vote), MPI_BYTE, from, vote_tag, comm_, request()), "MPI_Irecv");
      check(MPI_Isend(&vote_, sizeof(Vote), MPI_BYTE, to, vote_tag, comm_, request()), "MPI_Isend");
      ++detector_.sent_to(to).network;
      complete(call, {from, {0, ++received_[to_size(from)]}});
      if (other_vote_.group != vote_.group) detector_.give_up(call, absence_text);
      if (other_vote_.signature != vote_.signature || other_vote_.agreed == 0) vote_.agreed = 0;
      if ((size & step) != 0) (vote_.rest = vote_.window) += other_vote_.rest;
      vote_.window += other_vote_.window;
    }
    const LineageSum& all = std::has_single_bit(size) ? vote_.window : vote_.rest;
    // Lineages add up to 0 only over all members of the transfer, which always vote before a subgroup does.
    const bool is_part = size < call.transfer->members.size();
    if (vote_.agreed == 0 || !(is_part || all.agrees())) detector_.give_up(call, disagreement_text);
  }

  // Sends `out()` and receives `in()`, by one collective. What a rank has for itself need not arrive.
  void all_to_all(const Call& call, const ProcessGroup& group) {
    if (call.overlaps_product) return point_to_point(call, group);
    MPI_Comm comm = communicator(call, group);
    check(MPI_Ialltoallv(out_.at(0), out_.counts(), out_.offsets(), MPI_BYTE, in_.at(0), in_.counts(), in_.offsets(),
                         MPI_BYTE, comm, request()),
          "MPI_Ialltoallv");
    complete(call, {});
  }

  // Moves `routes` between `source` and the call's result. No stream of any rank is longer than `longest`.
  void exchange(const Call& call, const ProcessGroup& group, Routes& routes, const std::byte* source, Index longest) {
    const Index size = call.transfer->element_size;
    const Index most = chunk_elements(group.size(), size);
    for (Index moved = 0; moved < longest; moved += most) {
      out_.clear();
      in_.clear();
      for (std::size_t i = 0; i < group.size(); ++i) {
        out_.add(min(most, routes.out[i].left()) * size);
        in_.add(min(most, (routes.is_common && i == group.self ? routes.common : routes.in[i]).left()) * size);
      }
      for (std::size_t i = 0; i < group.size(); ++i) routes.out[i].pack(most * size, size, source, out_.at(i));
      if (routes.is_common) {
        routes.common.pack(most * size, size, source, in_.at(group.self));
        all_gather(call, group);
      } else if (call.transfer->kind == Collective::all_to_all) {
        all_to_all(call, group);
      } else {
        point_to_point(call, group);
      }
      for (std::size_t i = 0; i < group.size(); ++i) routes.in[i].unpack(most * size, size, in_.at(i), call.result);
    }
  }

  // The same where each rank has a group of its own. Each pair compares its calls, and settles the size of its steps.
  void exchange_with_neighbors(const Call& call, const ProcessGroup& group, Routes& routes) {
    const Index size = call.transfer->element_size;
    vote_ = {call.transfer->group, call.signature, group.size(), call.lineage, {}};
    votes_.assign(group.size(), vote_);
    for (const int peer : group.ranks) {
      if (peer == group.ranks[group.self]) continue;
      check(MPI_Isend(&vote_, sizeof(Vote), MPI_BYTE, peer, vote_tag, comm_, request()), "MPI_Isend");
      ++detector_.sent_to(peer).network;
    }
    for (std::size_t i = 0; i < group.size(); ++i) {
      const int peer = group.ranks[i];
      if (i == group.self) continue;
      check(MPI_Irecv(&votes_[i], sizeof(Vote), MPI_BYTE, peer, vote_tag, comm_, request()), "MPI_Irecv");
      detector_.await(call, {peer, {0, ++received_[to_size(peer)]}}, [&] { return test(&requests_.back(), 1); });
      if (votes_[i].group != vote_.group) detector_.give_up(call, absence_text);
      if (votes_[i].signature != vote_.signature || !call.matches(votes_[i].window)) {
        detector_.give_up(call, disagreement_text);
      }
    }
    for (bool more = true; more;) {
      out_.clear();
      in_.clear();
      for (std::size_t i = 0; i < group.size(); ++i) {
        const Index most = chunk_elements(std::max<std::size_t>(group.size(), votes_[i].agreed), size);
        out_.add(min(most, routes.out[i].left()) * size);
        in_.add(min(most, routes.in[i].left()) * size);
      }
      for (std::size_t i = 0; i < group.size(); ++i)
        routes.out[i].pack(out_.counts()[i], size, call.source, out_.at(i));
      point_to_point(call, group);
      more = false;
      for (std::size_t i = 0; i < group.size(); ++i) {
        routes.in[i].unpack(in_.counts()[i], size, in_.at(i), call.result);
        more = more || routes.in[i].left() + routes.out[i].left() > 0;
      }
    }
  }

  TYPESHARD_COLD void free_communicators() {
    for (auto& entry : communicators_) MPI_Comm_free(&entry.second);
    communicators_.clear();
  }

 private:
  struct Vote {
    Digest group;
    Digest signature;
    // Whether every rank that the sender has heard from has the sender's signature. Between neighbours, the size of the
    // sender's group.
    Digest agreed;
    // Sums over the last `step` ranks up to the sender, and the last `size % step`: steps overlap, and sums must not.
    LineageSum window;
    LineageSum rest;
  };

  void all_gather(const Call& call, const ProcessGroup& group) {
    if (call.overlaps_product) return point_to_point(call, group, true);
    MPI_Comm comm = communicator(call, group);
    check(MPI_Iallgatherv(MPI_IN_PLACE, 0, MPI_BYTE, in_.at(0), in_.counts(), in_.offsets(), MPI_BYTE, comm, request()),
          "MPI_Iallgatherv");
    complete(call, {});
  }

  // With `gathers`, each peer is sent this rank's part of `in()`.
  void point_to_point(const Call& call, const ProcessGroup& group, bool gathers = false) {
    // Over TCP, a message of under 64 KiB needs no handshake, and so travels while nobody polls.
    const int most = call.overlaps_product ? 60'000 : INT_MAX / 2;
    const auto post = [&](auto start, const char* name, std::size_t peer, PackedMessages& from, std::size_t part) {
      for (int at = 0; at < from.counts()[part]; at += most) {
        const int count = std::min(most, from.counts()[part] - at);
        check(start(from.at(part) + at, count, MPI_BYTE, group.ranks[peer], data_tag, comm_, request()), name);
      }
    };
    const std::size_t size = group.size();
    for (std::size_t step = 1; step < size; ++step) {
      const std::size_t i = (group.self + size - step) % size;
      post(MPI_Irecv, "MPI_Irecv", i, in_, i);
    }
    for (std::size_t step = 1; step < size; ++step) {
      const std::size_t i = (group.self + step) % size;
      post(MPI_Isend, "MPI_Isend", i, gathers ? in_ : out_, gathers ? group.self : i);
    }
    complete(call, {});
  }

  MPI_Request* request() { return &requests_.emplace_back(MPI_REQUEST_NULL); }

  void complete(const Call& call, const Dependency& awaited) {
    const bool is_eager = call.overlaps_product && awaited.peer < 0;
    detector_.await(call, awaited,
                    [&] { return test(requests_.data(), static_cast<int>(requests_.size()), is_eager); });
    requests_.clear();
  }

  static bool test(MPI_Request* requests, int count, bool is_eager = false) {
    if (is_complete(requests, count)) return true;
    HostTransport::leave_core_to_rank(is_eager ? 2000 : 50);
    return false;
  }

  // Call before `request`, since creating one completes requests of its own.
  MPI_Comm communicator(const Call& call, const ProcessGroup& group) {
    const auto known = communicators_.find(group.ranks);
    return known != communicators_.end() ? known->second : create_communicator(call, group);
  }

  TYPESHARD_COLD MPI_Comm create_communicator(const Call& call, const ProcessGroup& group) {
    // Creation blocks, and a rank may have voted and then timed out before the last one arrived.
    agree(call, group);
    MPI_Group everyone = MPI_GROUP_NULL;
    MPI_Group members = MPI_GROUP_NULL;
    MPI_Comm comm = MPI_COMM_NULL;
    check(MPI_Comm_group(comm_, &everyone), "MPI_Comm_group");
    check(MPI_Group_incl(everyone, static_cast<int>(group.size()), group.ranks.data(), &members), "MPI_Group_incl");
    const int code = MPI_Comm_create_group(comm_, members, creation_tag, &comm);
    MPI_Group_free(&members);
    MPI_Group_free(&everyone);
    check(code, "MPI_Comm_create_group");
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    return communicators_[group.ranks] = comm;
  }

  MPI_Comm comm_;
  DeadlockDetector& detector_;
  Index step_bytes_;
  // The number of votes received from each rank.
  std::vector<Digest> received_;
  std::map<std::vector<int>, MPI_Comm> communicators_;
  std::vector<MPI_Request> requests_;
  Vote vote_{};
  Vote other_vote_{};
  std::vector<Vote> votes_;
  PackedMessages out_;
  PackedMessages in_;
};

}  // namespace typeshard::detail::mpi
