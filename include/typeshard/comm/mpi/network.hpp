// What goes through MPI: the check that ranks on different hosts agree, and their data, in messages of bounded size.
#pragma once

#include <bit>
#include <cstddef>
#include <map>
#include <vector>

#include "typeshard/comm/mpi/deadlock.hpp"
#include "typeshard/comm/mpi/node_groups.hpp"
#include "typeshard/comm/mpi/stream.hpp"

namespace typeshard::detail::mpi {

// The messages of one direction of one step, one after another, with one for each rank of a party.
class Parcels {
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

  // Once all have been added.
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
  Network(MPI_Comm comm, DeadlockDetector& watch, Index step_bytes)
      : comm_(comm), watch_(watch), step_bytes_(step_bytes), received_(to_size(count_ranks(comm))) {}

  Parcels& out() { return out_; }
  Parcels& in() { return in_; }

  // How many elements each of `messages` may have in one step.
  Index lane(std::size_t messages, Index size) const {
    return max(step_bytes_ / size / static_cast<Index>(messages), 1);
  }

  // Returns once the whole party has made this call, after log2(size) messages. MPI's own collectives would hang or
  // overrun a buffer if it had not, and could not say who is missing.
  void agree(const Call& call, const ProcessGroup& party) {
    const std::size_t size = party.size();
    vote_ = {call.transfer->group, call.signature, 1, call.lineage, {}};
    for (std::size_t step = 1; step < size; step *= 2) {
      const int to = party.ranks[(party.self + step) % size];
      const int from = party.ranks[(party.self + size - step) % size];
      requests_.clear();
      check(MPI_Irecv(&other_vote_, sizeof(Vote), MPI_BYTE, from, vote_tag, comm_, request()), "MPI_Irecv");
      check(MPI_Isend(&vote_, sizeof(Vote), MPI_BYTE, to, vote_tag, comm_, request()), "MPI_Isend");
      ++watch_.sent_to(to).network;
      complete(call, {from, {0, ++received_[to_size(from)]}});
      if (other_vote_.group != vote_.group) watch_.give_up(call, absence_text);
      if (other_vote_.signature != vote_.signature || other_vote_.agreed == 0) vote_.agreed = 0;
      if ((size & step) != 0) (vote_.rest = vote_.window) += other_vote_.rest;
      vote_.window += other_vote_.window;
    }
    const LineageSum& all = std::has_single_bit(size) ? vote_.window : vote_.rest;
    // The terms add up to 0 only over all members, who have voted before any part of them does.
    const bool is_part = size < call.transfer->members.size();
    if (vote_.agreed == 0 || !(is_part || all.agrees())) watch_.give_up(call, disagreement_text);
  }

  // Sends `out()` and receives `in()`, by one collective.
  void all_to_all(const Call& call, const ProcessGroup& party) {
    MPI_Comm comm = communicator(call, party);
    requests_.clear();
    check(MPI_Ialltoallv(out_.at(0), out_.counts(), out_.offsets(), MPI_BYTE, in_.at(0), in_.counts(), in_.offsets(),
                         MPI_BYTE, comm, request()),
          "MPI_Ialltoallv");
    complete(call, {});
  }

  // Moves `routes` between `source` and the call's result. No stream of any rank is longer than `longest`.
  void exchange(const Call& call, const ProcessGroup& party, Routes& routes, const std::byte* source, Index longest) {
    const Index size = call.transfer->element_size;
    const Index most = lane(party.size(), size);
    for (Index moved = 0; moved < longest; moved += most) {
      out_.clear();
      in_.clear();
      for (std::size_t i = 0; i < party.size(); ++i) {
        out_.add(min(most, routes.out[i].left()) * size);
        in_.add(min(most, (routes.is_common && i == party.self ? routes.common : routes.in[i]).left()) * size);
      }
      for (std::size_t i = 0; i < party.size(); ++i) routes.out[i].pack(most, size, source, out_.at(i));
      if (routes.is_common) {
        routes.common.pack(most, size, source, in_.at(party.self));
        all_gather(call, party);
      } else if (call.transfer->kind == Collective::all_to_all) {
        all_to_all(call, party);
      } else {
        point_to_point(call, party);
      }
      for (std::size_t i = 0; i < party.size(); ++i) routes.in[i].unpack(most, size, in_.at(i), call.result);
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
    // Whether everyone that the sender has heard of has its signature.
    Digest agreed;
    // Over the last `step` ranks up to the sender, and over the last `size % step`: steps overlap, and sums must not.
    LineageSum window;
    LineageSum rest;
  };

  void all_gather(const Call& call, const ProcessGroup& party) {
    MPI_Comm comm = communicator(call, party);
    requests_.clear();
    check(MPI_Iallgatherv(MPI_IN_PLACE, 0, MPI_BYTE, in_.at(0), in_.counts(), in_.offsets(), MPI_BYTE, comm, request()),
          "MPI_Iallgatherv");
    complete(call, {});
  }

  void point_to_point(const Call& call, const ProcessGroup& party) {
    requests_.clear();
    for (std::size_t i = 0; i < party.size(); ++i) {
      if (in_.counts()[i] == 0) continue;
      check(MPI_Irecv(in_.at(i), in_.counts()[i], MPI_BYTE, party.ranks[i], data_tag, comm_, request()), "MPI_Irecv");
    }
    for (std::size_t i = 0; i < party.size(); ++i) {
      if (out_.counts()[i] == 0) continue;
      check(MPI_Isend(out_.at(i), out_.counts()[i], MPI_BYTE, party.ranks[i], data_tag, comm_, request()), "MPI_Isend");
    }
    complete(call, {});
  }

  MPI_Request* request() { return &requests_.emplace_back(MPI_REQUEST_NULL); }

  void complete(const Call& call, const Awaited& awaited) {
    watch_.await(call, awaited, [&] { return is_complete(requests_.data(), static_cast<int>(requests_.size())); });
  }

  MPI_Comm communicator(const Call& call, const ProcessGroup& party) {
    const auto known = communicators_.find(party.ranks);
    return known != communicators_.end() ? known->second : create_communicator(call, party);
  }

  TYPESHARD_COLD MPI_Comm create_communicator(const Call& call, const ProcessGroup& party) {
    // Creation blocks, and a rank may have voted and then timed out before the last one came.
    agree(call, party);
    MPI_Group everyone = MPI_GROUP_NULL;
    MPI_Group group = MPI_GROUP_NULL;
    MPI_Comm comm = MPI_COMM_NULL;
    check(MPI_Comm_group(comm_, &everyone), "MPI_Comm_group");
    check(MPI_Group_incl(everyone, static_cast<int>(party.size()), party.ranks.data(), &group), "MPI_Group_incl");
    const int code = MPI_Comm_create_group(comm_, group, creation_tag, &comm);
    MPI_Group_free(&group);
    MPI_Group_free(&everyone);
    check(code, "MPI_Comm_create_group");
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    return communicators_[party.ranks] = comm;
  }

  MPI_Comm comm_;
  DeadlockDetector& watch_;
  Index step_bytes_;
  // Votes, by rank.
  std::vector<Digest> received_;
  std::map<std::vector<int>, MPI_Comm> communicators_;
  std::vector<MPI_Request> requests_;
  Vote vote_{};
  Vote other_vote_{};
  Parcels out_;
  Parcels in_;
};

}  // namespace typeshard::detail::mpi
