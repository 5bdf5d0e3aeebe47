// What one rank holds of MPI for one launch or adopted mesh, on a communicator that nothing else uses.
#pragma once

#include <atomic>

#include "typeshard/comm/host_transport.hpp"
#include "typeshard/comm/mpi/collectives.hpp"

namespace typeshard::detail::mpi {

// The same on every rank, apart from `domain`.
struct Tuning {
  // One of a rank's two buffers in shared memory; a multiple of 64. Both fit in a core's own cache.
  Index round_bytes = Index{256} << 10;
  // What a rank sends or receives through MPI in one step, which keeps counts and offsets far below 2^31.
  Index step_bytes = Index{16} << 20;
  // Ranks that differ in this are treated as if on different hosts.
  int domain = 0;
};

struct World {
  // Collective. Takes over `own`.
  TYPESHARD_COLD World(MPI_Comm own, int level, double timeout_seconds, const Tuning& tuning)
      : comm(own),
        thread_level(level),
        watch(own, level, timeout_seconds),
        shared(own, watch, tuning.domain, tuning.round_bytes),
        network(own, watch, tuning.step_bytes),
        collectives(shared, network),
        is_one_host(shared.segment().ranks_on_host() == count_ranks(own)) {}

  MPI_Comm comm;
  int thread_level;
  DeadlockDetector watch;
  SharedMemory shared;
  Network network;
  Collectives collectives;
  bool is_one_host;
  // Then the watch refuses further collectives, though no rank has failed.
  std::atomic<bool> has_ended_well{false};
  // Null once the rank has gone. Guarded by the process's mutex.
  HostTransport* transport = nullptr;
};

}  // namespace typeshard::detail::mpi
