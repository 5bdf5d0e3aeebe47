// The transport of a rank that is an MPI process: its state for each mesh, and their shutdown before MPI_Finalize.
#pragma once

#include <atomic>
#include <exception>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "typeshard/comm/host_transport.hpp"
#include "typeshard/comm/mpi/collectives.hpp"

namespace typeshard::detail::mpi {

// The same on every rank, apart from `domain`.
struct Tuning {
  // One of a rank's two buffers in shared memory; a multiple of 64. Both fit in a core's own cache.
  Index round_bytes = Index{256} << 10;
  // What a rank sends or receives through MPI in one step, which keeps counts and offsets far below 2^31.
  Index step_bytes = Index{16} << 20;
  // Ranks with different domains are treated as if on different hosts.
  int domain = 0;
};

// One rank's MPI state for one launch or adopted mesh, on a private communicator.
struct World {
  // Collective. Takes ownership of `own`.
  TYPESHARD_COLD World(MPI_Comm own, int level, double timeout_seconds, const Tuning& tuning)
      : comm(own),
        thread_level(level),
        detector(own, level, timeout_seconds),
        shared(own, detector, tuning.domain, tuning.round_bytes),
        network(own, detector, tuning.step_bytes),
        collectives(shared, network),
        is_one_host(shared.segment().ranks_on_host() == count_ranks(own)) {
    check(MPI_Allreduce(&level, &least_thread_level, 1, MPI_INT, MPI_MIN, own), "MPI_Allreduce");
  }

  MPI_Comm comm;
  int thread_level;
  // Over all the processes.
  int least_thread_level = MPI_THREAD_SINGLE;
  DeadlockDetector detector;
  SharedMemory shared;
  Network network;
  Collectives collectives;
  bool is_one_host;
  // Set at a clean shutdown, after which the detector rejects collectives although no rank has failed.
  std::atomic<bool> is_shut_down{false};
  // Null once the rank is destroyed. Guarded by the Process's mutex.
  HostTransport* transport = nullptr;
};

class Process {
 public:
  // Never destroyed, since MPI may be finalised, and a mesh destroyed, during static destruction.
  static Process& instance() {
    static auto* const process = new Process;
    return *process;
  }

  // Returns the level of thread support, or throws if this thread may not call MPI.
  TYPESHARD_COLD static int thread_level(const CallSite& site) {
    if (query_flag(MPI_Finalized)) fail(site, {"MPI has been finalised, and cannot be used again in this process"});
    if (!query_flag(MPI_Initialized))
      fail(site, {"MPI is not initialised; call MPI_Init_thread first, or use mpi::launch"});
    int level = 0;
    check(MPI_Query_thread(&level), "MPI_Query_thread");
    if (level < MPI_THREAD_SERIALIZED && !query_flag(MPI_Is_thread_main)) {
      fail(site, {"at this level of thread support, only the thread that initialised MPI may use it; call "
                  "MPI_Init_thread on this thread first, or ask it for MPI_THREAD_MULTIPLE"});
    }
    return level;
  }

  TYPESHARD_COLD void add(const std::shared_ptr<World>& world, HostTransport& transport) {
    const std::lock_guard lock(mutex_);
    if (!is_hooked_) {
      // MPI_Finalize begins by deleting the attributes of MPI_COMM_SELF, while all of MPI still works.
      int key = MPI_KEYVAL_INVALID;
      check(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_finalize, &key, nullptr), "MPI_Comm_create_keyval");
      check(MPI_Comm_set_attr(MPI_COMM_SELF, key, nullptr), "MPI_Comm_set_attr");
      MPI_Comm_free_keyval(&key);
      is_hooked_ = true;
    }
    free_finished();
    worlds_.push_back(world);
    world->transport = &transport;
  }

  // Does not block. A later call frees the communicator, once every rank has left it.
  TYPESHARD_COLD void release(World& world) noexcept {
    const std::lock_guard lock(mutex_);
    world.transport = nullptr;
    world.shared.segment().unmap();
    world.shared.heaps().disconnect();
    if (world.detector.may_call_mpi()) free_finished();
  }

  TYPESHARD_COLD void await_others(const World& world) {
    for (Backoff backoff;; backoff.pause()) {
      const std::lock_guard lock(mutex_);
      free_finished();
      if (world.comm == MPI_COMM_NULL) return;
    }
  }

 private:
  TYPESHARD_COLD static int on_finalize(MPI_Comm /*self*/, int /*key*/, void* /*value*/, void* /*state*/) noexcept {
    Process& process = instance();
    const std::lock_guard lock(process.mutex_);
    for (const std::shared_ptr<World>& world : process.worlds_) {
      if (world->transport == nullptr) continue;
      world->transport->stop();
      world->transport = nullptr;
    }
    for (Backoff backoff; !process.worlds_.empty(); backoff.pause()) process.free_finished();
    return MPI_SUCCESS;
  }

  TYPESHARD_COLD void free_finished() noexcept {
    for (auto at = worlds_.begin(); at != worlds_.end();) {
      const auto entry = at++;
      World& world = **entry;
      if (world.transport != nullptr || !have_all_left(world)) continue;
      world.detector.stop_polling();
      if (world.detector.has_failed()) {
        // Leaked, since MPI may still hold the world's buffers, and messages for its communicator.
        failed_worlds_.splice(failed_worlds_.end(), worlds_, entry);
        world.comm = MPI_COMM_NULL;
      } else {
        world.is_shut_down = true;
        world.network.free_communicators();
        MPI_Comm_free(&world.comm);
        world.detector.close("typeshard: a mesh was used to communicate after MPI_Finalize");
        worlds_.erase(entry);
      }
    }
  }

  static bool have_all_left(World& world) noexcept {
    try {
      world.detector.leave();
      return world.detector.have_all_left();
    } catch (const std::exception& error) {
      world.detector.close(error.what());
      return true;
    }
  }

  std::mutex mutex_;
  bool is_hooked_ = false;
  std::list<std::shared_ptr<World>> worlds_;
  std::list<std::shared_ptr<World>> failed_worlds_;
};

class MpiTransport final : public HostTransport {
 public:
  explicit MpiTransport(std::shared_ptr<World> world) : world_(std::move(world)) {
    Process::instance().add(world_, *this);
  }
  ~MpiTransport() override {
    stop();
    Process::instance().release(*world_);
  }

  void poll() override {
    progress();
    if (world_->detector.has_failed() && !world_->is_shut_down) world_->detector.throw_if_failed();
  }

  ChunkSize chunk_size(const ProcessGroups& groups) override {
    if (world_->is_one_host || world_->least_thread_level != MPI_THREAD_MULTIPLE) return {};
    const auto [known, is_new] = spans_hosts_.try_emplace(mix(groups.mesh, groups.axes));
    if (is_new) known->second = groups.span_hosts([&](int rank) { return world_->shared.segment().host_of(rank); });
    return known->second ? cpu_chunk_size : ChunkSize{};
  }

  void finish() override {
    stop();
    if (can_progress()) world_->detector.leave();
  }

 private:
  void run(const Call& call) override {
    world_->detector.throw_if_failed();
    try {
      world_->collectives.run(call);
    } catch (...) {
      world_->detector.fail(message_of(std::current_exception()));
      throw;
    }
  }

  // Shared memory needs no MPI call, but MPI_THREAD_SINGLE allows no second thread at all.
  bool may_use_thread() const override {
    const int level = world_->thread_level;
    if (world_->detector.has_failed()) return false;
    return level == MPI_THREAD_MULTIPLE || (level != MPI_THREAD_SINGLE && world_->is_one_host);
  }

  bool can_progress() const { return world_->detector.may_call_mpi() && world_->comm != MPI_COMM_NULL; }

  bool progress() noexcept override {
    if (!can_progress()) return false;
    try {
      world_->detector.poll();
    } catch (const std::exception& error) {
      world_->detector.close(error.what());
    }
    return world_->thread_level != MPI_THREAD_MULTIPLE;
  }

  std::shared_ptr<World> world_;
  std::map<Digest, bool> spans_hosts_;
};

}  // namespace typeshard::detail::mpi
