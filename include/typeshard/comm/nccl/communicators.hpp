// Creates, splits, adopts, monitors and frees a rank's NCCL communicators, one for each of its groups.
#pragma once

#include <nccl.h>

#include <atomic>
#include <concepts>
#include <cstring>
#include <deque>
#include <string>

#include "typeshard/backend/cuda/captured_graph.hpp"
#include "typeshard/backend/cuda/options.hpp"
#include "typeshard/comm/nccl/channel.hpp"
#include "typeshard/comm/nccl/watchdog.hpp"

namespace typeshard::detail::gpu {

// We create blocking ones, as NCCL starts a thread for each non-blocking collective. The watchdog aborts them.
class Communicators {
 public:
  Communicators(HostChannel& channel, GraphRegistry& graphs, int rank, int device, double timeout)
      : channel_(channel), graphs_(graphs), rank_(rank), watchdog_(channel.host(), rank, device, timeout) {}
  ~Communicators() { abort(); }

  // ncclCommSplit needs every rank of the parent, while a collective involves only its group; so all sets of axes are
  // split off now. A program that supplies only per-axis communicators gets no others until it uses them.
  TYPESHARD_COLD void connect(const Layout& mesh, const CudaResources& adopted, int device, const CallSite& site) {
    require_version(site);
    Mask real = 0;
    for (int a = 0; a < mesh.axes; ++a) {
      if (mesh.size[a] > 1) real |= bit(a);
      if (!adopted.axes.empty()) adopt(adopted.axes[to_size(a)], group_along(mesh, bit(a), rank_), device, site);
    }
    const ProcessGroup everyone = group_along(mesh, real, rank_);
    const bool adopts_axes = !entries_.empty();
    adopt(adopted.world, everyone, device, site);
    if (adopts_axes && adopted.world == nullptr) return;
    // An adopted parent could not be aborted if a rank never arrived to split it.
    channel_.barrier(everyone, {0, site});
    ncclComm_t world = of(everyone, {0, site});
    for (Mask axes = 1; axes < real; ++axes) {
      if ((axes & ~real) != 0) continue;
      const ProcessGroup group = group_along(mesh, axes, rank_);
      if (find(group) == nullptr) split(world, group);
    }
  }

  // Creates the communicator if the group has none yet, as in a refactored mesh. All members make this call.
  ncclComm_t of(const ProcessGroup& group, const CallTag& tag) {
    const Entry* entry = find(group);
    return entry != nullptr ? entry->comm : create(group, tag);
  }

  bool is_adopted(const ProcessGroup& group) const {
    const Entry* entry = find(group);
    return entry != nullptr && !entry->is_owned;
  }

  // Runs `enqueue`, which puts collectives on `stream`, monitored by the watchdog. The stream is null in a capture.
  template <std::invocable Enqueue>
  void launch(cudaStream_t stream, Enqueue enqueue) {
    throw_if_failed();
    watchdog_.watch([&] {
      enqueue();
      if (stream != nullptr) watchdog_.record_end(stream);
    });
  }

  // A non-blocking communicator may still be busy after ncclSuccess: in NCCL 2.23 for built-in collectives, and in
  // every version for a split. Adopted ones may be non-blocking, and NCCL_COMM_BLOCKING=0 makes ours so.
  void complete(ncclResult_t result, ncclComm_t comm, const char* doing) {
    if (result == ncclSuccess && comm != nullptr) result = ncclInProgress;
    poll_until([&](double waited) {
      if (result == ncclInProgress) result = watchdog_.state_of(comm);
      if (result == ncclInProgress) keep_waiting(waited);
      return result != ncclInProgress;
    });
    if (result != ncclSuccess) stop_with(watchdog_.error_message(result, comm, doing));
  }

  void throw_if_failed() {
    if (watchdog_.has_failed()) throw_failure();
  }

  void check_health(double waited) {
    throw_if_failed();
    for (const Entry& entry : entries_) {
      const ncclResult_t state = watchdog_.state_of(entry.comm);
      if (!is_ok(state)) stop_with(watchdog_.error_message(state, entry.comm, "running a collective"));
    }
    if (waited == 0) watchdog_.check_end();
    if (watchdog_.is_overdue(waited)) stop_with(watchdog_.timeout_message());
  }

  // Destroys children before their parent. There is no timeout, since peers may still be working.
  TYPESHARD_COLD void finish() {
    watchdog_.disable_timeout();
    graphs_.release();
    for (std::size_t left = entries_.size(); left > 0; --left) {
      const Entry& entry = entries_[left - 1];
      if (entry.is_owned) launch(nullptr, [&] { complete(ncclCommFinalize(entry.comm), entry.comm, "finishing"); });
    }
    if (!watchdog_.release()) throw_failure();
    for (; !entries_.empty(); entries_.pop_back()) {
      if (entries_.back().is_owned) ncclCommDestroy(entries_.back().comm);
    }
  }

 private:
  struct Entry {
    Digest group;
    bool is_owned;
    // NCCL may write this later, from a thread of its own, so entries never move.
    ncclComm_t comm = nullptr;
  };

  // In older versions, ncclCommAbort frees at once, even within a group call.
  static void require_version(const CallSite& site) {
    int version = 0;
    ncclGetVersion(&version);
    if (version >= 22200) return;
    fail(site,
         {"NCCL 2.22 or later is needed, and this program has loaded ", version / 10000, ".", version / 100 % 100});
  }

  // A split would otherwise inherit the setting of an adopted parent.
  static ncclConfig_t blocking() {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 1;
    return config;
  }

  const Entry* find(const ProcessGroup& group) const {
    for (const Entry& entry : entries_) {
      if (entry.group == group.digest) return &entry;
    }
    return nullptr;
  }

  TYPESHARD_COLD void adopt(ncclComm_t comm, const ProcessGroup& group, int device, const CallSite& site) {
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

  TYPESHARD_COLD ncclComm_t create(const ProcessGroup& group, const CallTag& tag) {
    ncclUniqueId id{};
    if (group.self == 0) complete(ncclGetUniqueId(&id), nullptr, "making an id");
    HostChannel::Word words[sizeof id / sizeof(HostChannel::Word)];
    std::memcpy(words, &id, sizeof id);
    std::memcpy(&id, channel_.all_gather(group, words, tag).data(), sizeof id);
    Entry& entry = entries_.emplace_back(Entry{group.digest, true});
    ncclConfig_t config = blocking();
    launch(nullptr, [&] {
      // In a group call the handle comes at once, and ncclGroupEnd waits for peers, which the watchdog can abort.
      ncclGroupStart();
      const ncclResult_t result =
          ncclCommInitRankConfig(&entry.comm, static_cast<int>(group.ranks.size()), id, group.self, &config);
      watchdog_.add(entry.comm);
      const ncclResult_t ended = ncclGroupEnd();
      complete(is_ok(result) ? ended : result, entry.comm, "connecting");
    });
    return entry.comm;
  }

  // Aborting the parent also ends a split.
  TYPESHARD_COLD void split(ncclComm_t parent, const ProcessGroup& group) {
    Entry& entry = entries_.emplace_back(Entry{group.digest, true});
    ncclConfig_t config = blocking();
    launch(nullptr, [&] {
      const ncclResult_t result = ncclCommSplit(parent, group.ranks[0], group.self, &entry.comm, &config);
      ncclComm_t child = std::atomic_ref(entry.comm).load();
      watchdog_.add(child);
      complete(result, parent, "splitting a communicator");
      poll_until([&](double waited) {
        keep_waiting(waited);
        return std::atomic_ref(entry.comm).load() != nullptr;
      });
      if (child == nullptr) watchdog_.add(entry.comm);
      complete(ncclInProgress, entry.comm, "splitting a communicator");
    });
  }

  void keep_waiting(double waited) {
    throw_if_failed();
    channel_.poll();
    if (watchdog_.is_overdue(waited)) stop_with(watchdog_.timeout_message());
  }

  // Every later collective and wait throws the same error.
  [[noreturn]] TYPESHARD_COLD void stop_with(const std::string& message) {
    watchdog_.fail(message);
    throw_failure();
  }

  // The host transport's error takes precedence: an NCCL error is often the result of a peer's abort.
  [[noreturn]] TYPESHARD_COLD void throw_failure() {
    abort();
    channel_.poll();
    throw Error(watchdog_.failure());
  }

  TYPESHARD_COLD void abort() noexcept {
    graphs_.release();
    watchdog_.abort();
  }

  HostChannel& channel_;
  GraphRegistry& graphs_;
  int rank_;
  std::deque<Entry> entries_;
  Watchdog watchdog_;
};

}  // namespace typeshard::detail::gpu
