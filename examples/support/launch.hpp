// Gives the examples their device, and their ranks: processes when `mpirun` started the program, and else threads.
#pragma once

#include <cstdlib>
#include <initializer_list>
#include <string>
#include <utility>
#include <vector>

#include "typeshard/sharding.hpp"

#ifdef TYPESHARD_WITH_CUDA
#include "typeshard/cuda.hpp"
#endif
#ifdef TYPESHARD_WITH_MPI
#include "typeshard/mpi.hpp"
#endif

namespace example {

using typeshard::Index;

// The value of the first of these variables that is set, or 0.
inline Index from_environment(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (const char* text = std::getenv(name)) return std::strtoll(text, nullptr, 10);
  }
  return 0;
}

// How many processes the launcher of Open MPI or of MPICH started; 0 if neither did.
inline Index processes() { return from_environment({"OMPI_COMM_WORLD_SIZE", "PMI_SIZE"}); }

// Whether this process is the one that prints, outside a launch.
inline bool is_first_process() { return from_environment({"OMPI_COMM_WORLD_RANK", "PMI_RANK"}) == 0; }

inline Index default_ranks(Index on_threads) { return processes() > 0 ? processes() : on_threads; }

// Calls `body(Cpu{})` or `body(Cuda{})`.
template <class F>
void on_device(const std::string& device, F&& body) {
  // Leaving the CPU out halves the build.
#ifdef TYPESHARD_ONLY_CUDA
  if (device == "cpu") throw typeshard::Error("typeshard: this build of the example takes only --device cuda");
#else
  if (device == "cpu") return body(typeshard::Cpu{});
#endif
#ifdef TYPESHARD_WITH_CUDA
  body(typeshard::Cuda{});
#else
  throw typeshard::Error("typeshard: this example was built without CUDA; start it with examples/run, which uses nvcc");
#endif
}

// Runs `body(mesh)` on every rank of a mesh of these sizes.
template <class M, class F>
void launch(const std::vector<Index>& sizes, F&& body, const typeshard::LaunchOptions& options = {}) {
  if (processes() == 0) return typeshard::launch<M>(sizes, std::forward<F>(body), options);
#ifdef TYPESHARD_WITH_MPI
  typeshard::mpi::launch<M>(sizes, std::forward<F>(body), options);
#else
  throw typeshard::Error(
      "typeshard: mpirun started this example, but it was built without MPI; install MPI (Debian: libopenmpi-dev) "
      "and build it again, or start it directly to use threads");
#endif
}

}  // namespace example
