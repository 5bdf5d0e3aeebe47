// Launches the examples on their device: as processes under `mpirun` or `srun`, and otherwise as threads.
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

// The value of the first of these variables that is set, or -1.
inline Index from_environment(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (const char* text = std::getenv(name)) return std::strtoll(text, nullptr, 10);
  }
  return -1;
}

// The rank set by the launchers of Open MPI, MPICH, Intel MPI, MVAPICH, PMIx or Cray, or by Slurm's `srun`; -1 if none
// started this process. Slurm sets SLURM_PROCID in a batch script too, but the step's size only under `srun`.
inline Index launcher_rank() {
  const Index rank = from_environment(
      {"OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "MV2_COMM_WORLD_RANK", "PALS_RANKID", "ALPS_APP_PE"});
  return rank < 0 && from_environment({"SLURM_STEP_NUM_TASKS"}) > 0 ? from_environment({"SLURM_PROCID"}) : rank;
}

[[noreturn]] inline void refuse_launcher() {
  throw typeshard::Error(
      "typeshard: mpirun or another launcher started this example, but it was built without MPI; install MPI (Debian: "
      "libopenmpi-dev) and build it again, or start it directly to use threads");
}

// How many processes the launcher started; 0 if the ranks are threads, as they are in a Slurm step of one task.
inline Index processes() {
  static const Index count = []() -> Index {
    if (const Index size = from_environment({"OMPI_COMM_WORLD_SIZE"}); size > 0) return size;
    const Index size = from_environment({"PMI_SIZE", "MV2_COMM_WORLD_SIZE"});
    const Index tasks = from_environment({"SLURM_STEP_NUM_TASKS"});
    if (size > 1 || (size == 1 && tasks < 0)) return size;
    if (tasks > 0) return tasks > 1 ? tasks : 0;
    if (launcher_rank() < 0) return 0;
#ifdef TYPESHARD_WITH_MPI
    // Under PMIx, the world size is available only through MPI.
    namespace detail = typeshard::detail;
    detail::mpi::Startup::instance().initialise(detail::checked_timeout({}),
                                                {"example::processes", detail::SourceLocation{}});
    int world = 0;
    MPI_Comm_size(MPI_COMM_WORLD, &world);
    if (launcher_rank() < world) return world > 1 ? world : 0;
    throw typeshard::Error("typeshard: a launcher started this process as rank " + std::to_string(launcher_rank()) +
                           ", but this MPI library cannot join the others; use its own mpirun");
#else
    refuse_launcher();
#endif
  }();
  return count;
}

// Whether this process is the one that prints, outside a launch.
inline bool is_first_process() { return launcher_rank() <= 0; }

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
  refuse_launcher();
#endif
}

}  // namespace example
