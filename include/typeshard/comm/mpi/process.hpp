// The state that MPI makes global: its level of thread support, and the communicators that must be wound up before its
// end.
#pragma once

#include <list>
#include <memory>
#include <mutex>

#include "typeshard/comm/mpi/world.hpp"

namespace typeshard::detail::mpi {

class Process {
 public:
  // Never destroyed, since MPI may end, and a mesh may go, during static destruction.
  static Process& instance() {
    static auto* const process = new Process;
    return *process;
  }

  // The level of thread support, once it is known that this thread may call MPI.
  TYPESHARD_COLD static int thread_level(const CallSite& site) {
    if (holds(MPI_Finalized)) fail(site, {"MPI has been finalised, and cannot be used again in this process"});
    if (!holds(MPI_Initialized)) fail(site, {"MPI is not initialised; call MPI_Init_thread first, or use mpi::launch"});
    int level = 0;
    check(MPI_Query_thread(&level), "MPI_Query_thread");
    if (level < MPI_THREAD_SERIALIZED && !holds(MPI_Is_thread_main)) {
      fail(site, {"at this level of thread support, only the thread that initialised MPI may use it; call "
                  "MPI_Init_thread on this thread first, or ask it for MPI_THREAD_MULTIPLE"});
    }
    return level;
  }

  TYPESHARD_COLD void enlist(const std::shared_ptr<World>& world, HostTransport& transport) {
    const std::lock_guard lock(mutex_);
    if (!is_hooked_) {
      // MPI_Finalize begins by deleting the attributes of MPI_COMM_SELF, while all of MPI still works.
      int key = MPI_KEYVAL_INVALID;
      check(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, wind_up, &key, nullptr), "MPI_Comm_create_keyval");
      check(MPI_Comm_set_attr(MPI_COMM_SELF, key, nullptr), "MPI_Comm_set_attr");
      MPI_Comm_free_keyval(&key);
      is_hooked_ = true;
    }
    collect();
    worlds_.push_back(world);
    world->transport = &transport;
  }

  // Waits for nobody. The communicator is freed by a later call, once every rank has left it.
  TYPESHARD_COLD void retire(World& world) noexcept {
    const std::lock_guard lock(mutex_);
    world.transport = nullptr;
    world.shared.segment().unmap();
    if (world.watch.may_call_mpi()) collect();
  }

  TYPESHARD_COLD void await_others(const World& world) {
    for (Backoff patience;; patience.pause()) {
      const std::lock_guard lock(mutex_);
      collect();
      if (world.comm == MPI_COMM_NULL) return;
    }
  }

 private:
  TYPESHARD_COLD static int wind_up(MPI_Comm /*self*/, int /*key*/, void* /*value*/, void* /*state*/) noexcept {
    Process& process = instance();
    const std::lock_guard lock(process.mutex_);
    for (const std::shared_ptr<World>& world : process.worlds_) {
      if (world->transport == nullptr) continue;
      world->transport->stop();
      world->transport = nullptr;
    }
    for (Backoff patience; !process.worlds_.empty(); patience.pause()) process.collect();
    return MPI_SUCCESS;
  }

  TYPESHARD_COLD void collect() noexcept {
    for (auto at = worlds_.begin(); at != worlds_.end();) {
      const auto entry = at++;
      World& world = **entry;
      if (world.transport != nullptr || !is_settled(world)) continue;
      world.watch.stop_polling();
      if (world.watch.has_failed()) {
        // MPI may still hold its buffers, and messages for its communicator.
        wrecks_.splice(wrecks_.end(), worlds_, entry);
        world.comm = MPI_COMM_NULL;
      } else {
        world.has_ended_well = true;
        world.network.free_communicators();
        MPI_Comm_free(&world.comm);
        world.watch.close("typeshard: a mesh was used to communicate after MPI_Finalize");
        worlds_.erase(entry);
      }
    }
  }

  static bool is_settled(World& world) noexcept {
    try {
      world.watch.leave();
      return world.watch.is_settled();
    } catch (const std::exception& error) {
      world.watch.close(error.what());
      return true;
    }
  }

  std::mutex mutex_;
  bool is_hooked_ = false;
  std::list<std::shared_ptr<World>> worlds_;
  std::list<std::shared_ptr<World>> wrecks_;
};

}  // namespace typeshard::detail::mpi
