// Puts a test's mesh on the first processes of the job, which may simulate several hosts.
#pragma once

#include <doctest/doctest.h>

#include <string>
#include <vector>

#include "support/ranks.hpp"
#include "typeshard/mpi.hpp"

namespace support {

inline int process() { return typeshard::detail::mpi::rank_in(MPI_COMM_WORLD); }
inline int processes() { return typeshard::detail::mpi::count_ranks(MPI_COMM_WORLD); }

// The simulated cluster on which `on_mesh` runs.
struct Cluster {
  // A letter for each process names its host. Empty leaves them where they are.
  std::string hosts;
  // Rounds, messages and chunks of a few elements, so that small tensors take many.
  bool tiny = false;
  double timeout = 120;
};

// Applies `cluster` to the meshes made in its scope.
class OnCluster {
 public:
  explicit OnCluster(const Cluster& cluster);
  OnCluster(const OnCluster&) = delete;
  OnCluster& operator=(const OnCluster&) = delete;
  ~OnCluster();

 private:
  Cluster before_;
};

inline constexpr int tiny_step_bytes = 256;

// A call by which the library moved data.
struct MpiCall {
  std::string function;
  int ranks = 0;
  // To or from other processes.
  long long bytes_sent = 0;
  long long bytes_received = 0;
};

// Those since the last time that this was called.
std::vector<MpiCall> take_mpi_calls();

}  // namespace support
