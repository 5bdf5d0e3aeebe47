// A rank's NCCL communicators, one for each group that it is in: made, split off or adopted; watched; and released.
#pragma once

#include <nccl.h>

#include <atomic>
#include <cstring>
#include <deque>
#include <string>
#include <vector>

#include "typeshard/cuda/channel.hpp"
#include "typeshard/cuda/options.hpp"
#include "typeshard/cuda/recording.hpp"

namespace typeshard::detail::gpu {

// Ours do not block, since NCCL can be aborted safely only while no thread is inside it.
class Communicators {
 public:
  Communicators(Channel& channel, Recordings& recordings, int rank, double timeout)
      : channel_(channel), recordings_(recordings), rank_(rank), timeout_(timeout) {}
  Communicators(const Communicators&) = delete;
  Communicators& operator=(const Communicators&) = delete;
  ~Communicators() { abort(); }

  // Splitting takes every rank of the parent, and a collective takes only those of its group; so it is done now, for
  // every set of axes. A program that lends only its axes gets no communicator that it does not use.
  TYPESHARD_COLD void connect(const Layout& mesh, const CudaResources& lent, int device, const Site& site) {
    Mask real = 0;
    for (int a = 0; a < mesh.axes; ++a) {
      if (mesh.size[a] > 1) real |= bit(a);
      if (!lent.axes.empty()) adopt(lent.axes[to_size(a)], group_along(mesh, bit(a), rank_), device, site);
    }
    const Group everyone = group_along(mesh, real, rank_);
    const bool lends_axes = !entries_.empty();
    adopt(lent.world, everyone, device, site);
    if (lends_axes && lent.world == nullptr) return;
    ncclComm_t world = of(everyone, {0, site});
    for (Mask axes = 1; axes < real; ++axes) {
      if ((axes & ~real) != 0) continue;
      const Group group = group_along(mesh, axes, rank_);
      if (find(group) == nullptr) split(world, group);
    }
  }

  // A group that has none yet, as in a refactored mesh, makes it now. All its members are here.
  ncclComm_t of(const Group& group, const Occasion& occasion) {
    const Entry* entry = find(group);
    return entry != nullptr ? entry->comm : create(group, occasion);
  }

  // A call that answers ncclInProgress has not yet put its work on the stream.
  void complete(ncclResult_t result, ncclComm_t comm, const char* doing) {
    poll_until([&](double waited) {
      if (result == ncclInProgress) result = state_of(comm);
      if (result == ncclInProgress) keep_waiting(waited);
      return result != ncclInProgress;
    });
    if (result != ncclSuccess) give_up(result, comm, doing);
  }

  void watch(double waited) {
    if (!failure_.empty()) throw Error(failure_);
    for (const Entry& entry : entries_) {
      const ncclResult_t state = state_of(entry.comm);
      if (state != ncclSuccess && state != ncclInProgress) give_up(state, entry.comm, "running a collective");
    }
    if (waited > timeout_) time_out();
  }

  // Children go before their parent.
  TYPESHARD_COLD void finish() {
    is_finishing_ = true;
    recordings_.release();
    for (; !entries_.empty(); entries_.pop_back()) {
      ncclComm_t comm = entries_.back().comm;
      if (!entries_.back().is_ours) continue;
      complete(ncclCommFinalize(comm), comm, "finishing");
      ncclCommDestroy(comm);
    }
  }

 private:
  struct Entry {
    Digest group;
    bool is_ours;
    // NCCL may write this later, from a thread of its own, so entries never move.
    ncclComm_t comm = nullptr;
  };

  static ncclConfig_t without_blocking() {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    return config;
  }

  static ncclResult_t state_of(ncclComm_t comm) {
    ncclResult_t state = ncclSuccess;
    const ncclResult_t asked = ncclCommGetAsyncError(comm, &state);
    return asked != ncclSuccess ? asked : state;
  }

  const Entry* find(const Group& group) const {
    for (const Entry& entry : entries_) {
      if (entry.group == group.digest) return &entry;
    }
    return nullptr;
  }

  TYPESHARD_COLD void adopt(ncclComm_t comm, const Group& group, int device, const Site& site) {
    if (comm == nullptr) return;
    int count = 0;
    int place = 0;
    int its_device = 0;
    complete(ncclCommCount(comm, &count), comm, "adopting a communicator");
    complete(ncclCommUserRank(comm, &place), comm, "adopting a communicator");
    complete(ncclCommCuDevice(comm, &its_device), comm, "adopting a communicator");
    if (to_size(count) != group.ranks.size() || place != group.self || its_device != device) {
      fail(site, {"an adopted communicator does not fit the mesh: rank ", rank_, " is member ", group.self, " of ",
                  static_cast<Index>(group.ranks.size()), " on GPU ", device, ", and the communicator says member ",
                  place, " of ", count, " on GPU ", its_device});
    }
    entries_.push_back({group.digest, false, comm});
  }

  TYPESHARD_COLD ncclComm_t create(const Group& group, const Occasion& occasion) {
    ncclUniqueId id{};
    if (group.self == 0) complete(ncclGetUniqueId(&id), nullptr, "making an id");
    Channel::Word words[sizeof id / sizeof(Channel::Word)];
    std::memcpy(words, &id, sizeof id);
    std::memcpy(&id, channel_.all_gather(group, words, occasion).data(), sizeof id);
    Entry& entry = entries_.emplace_back(Entry{group.digest, true});
    ncclConfig_t config = without_blocking();
    const ncclResult_t result =
        ncclCommInitRankConfig(&entry.comm, static_cast<int>(group.ranks.size()), id, group.self, &config);
    complete(result == ncclSuccess ? ncclInProgress : result, entry.comm, "connecting");
    return entry.comm;
  }

  TYPESHARD_COLD void split(ncclComm_t parent, const Group& group) {
    Entry& entry = entries_.emplace_back(Entry{group.digest, true});
    ncclConfig_t config = without_blocking();
    const ncclResult_t result = ncclCommSplit(parent, group.ranks[0], group.self, &entry.comm, &config);
    // Even after ncclSuccess, the work may go on in the background.
    complete(result == ncclSuccess ? ncclInProgress : result, parent, "splitting a communicator");
    poll_until([&](double waited) {
      keep_waiting(waited);
      return std::atomic_ref(entry.comm).load() != nullptr;
    });
    complete(ncclInProgress, entry.comm, "splitting a communicator");
  }

  // A rank that finishes may have to wait for peers that are still at work, for however long.
  void keep_waiting(double waited) {
    channel_.host().poll();
    if (waited > timeout_ && !is_finishing_) time_out();
  }

  [[noreturn]] TYPESHARD_COLD void time_out() {
    stop_with(join({timeout_text, "\n  rank ", rank_, " was waiting for NCCL"}));
  }

  [[noreturn]] TYPESHARD_COLD void give_up(ncclResult_t result, ncclComm_t comm, const char* doing) {
    const std::string detail = ncclGetLastError(comm);
    stop_with(join({"typeshard: NCCL failed on rank ", rank_, " while ", doing, ": ", ncclGetErrorString(result),
                    detail.empty() ? "" : "\n  ", detail}));
  }

  // Every later collective and wait throws the same.
  [[noreturn]] TYPESHARD_COLD void stop_with(const std::string& message) {
    failure_ = message;
    abort();
    throw Error(message);
  }

  // As one group, since aborting one communicator may wait for a kernel of another.
  TYPESHARD_COLD void abort() noexcept {
    if (entries_.empty()) return;
    recordings_.release();
    ncclGroupStart();
    for (std::size_t left = entries_.size(); left > 0; --left) {
      Entry& entry = entries_[left - 1];
      ncclComm_t comm = std::atomic_ref(entry.comm).load();
      if (entry.is_ours && comm != nullptr) ncclCommAbort(comm);
    }
    ncclGroupEnd();
    entries_.clear();
  }

  Channel& channel_;
  Recordings& recordings_;
  int rank_;
  double timeout_;
  std::deque<Entry> entries_;
  std::string failure_;
  bool is_finishing_ = false;
};

}  // namespace typeshard::detail::gpu
