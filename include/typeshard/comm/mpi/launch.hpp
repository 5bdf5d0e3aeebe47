// Makes a rank of each process of a communicator, and ends the job when one fails.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <exception>
#include <memory>
#include <optional>

#include "typeshard/backend/cpu/simd_isa.hpp"
#include "typeshard/comm/mpi/startup.hpp"
#include "typeshard/comm/mpi/trace.hpp"
#include "typeshard/comm/mpi/transport.hpp"
#include "typeshard/runtime/launch.hpp"

namespace typeshard::detail::mpi {

// A mesh to be launched on processes. Only `make` knows the device.
struct LaunchSpec {
  Grid grid;
  const LaunchOptions& options;
  MakeRank make;
  bool computes_on_host;
  CallSite site;
  Tuning tuning{};
};

// Vectors of different widths sum in different orders, so replicas would drift apart, except in reproducible mode.
TYPESHARD_COLD inline void require_same_arithmetic(MPI_Comm comm, bool is_reproducible, const CallSite& site) {
  const int own = static_cast<int>(cpu::best_isa()), mode = is_reproducible ? 1 : 0;
  int bounds[] = {own, -own, mode, -mode};
  check(MPI_Allreduce(MPI_IN_PLACE, bounds, 4, MPI_INT, MPI_MIN, comm), "MPI_Allreduce");
  if (bounds[2] != -bounds[3]) {
    fail_on(rank_in(comm), site, "typeshard: only some of the processes are in reproducible mode; set it for all");
  }
  if (bounds[0] == -bounds[1] || (is_reproducible && bounds[0] >= static_cast<int>(cpu::Isa::avx2))) return;
  const char* least = cpu::isa_name(static_cast<cpu::Isa>(bounds[0]));
  fail_on(rank_in(comm), site,
          join({"typeshard: the processes use different instruction sets, so their replicas would differ; set "
                "TYPESHARD_ISA=",
                least, " for all"}),
          join({"from ", least, " to ", cpu::isa_name(static_cast<cpu::Isa>(-bounds[1]))}));
}

// Collective over `comm`, which is not used afterwards.
TYPESHARD_COLD inline std::shared_ptr<World> open_world(MPI_Comm comm, const LaunchSpec& spec) {
  const CallSite& site = spec.site;
  const double timeout = checked_timeout(spec.options);
  const int level = Process::thread_level(site);
  int joins_groups = 0;
  if (comm == MPI_COMM_NULL) fail(site, {"the communicator is MPI_COMM_NULL, so this process is not in the mesh"});
  check(MPI_Comm_test_inter(comm, &joins_groups), "MPI_Comm_test_inter");
  if (joins_groups != 0) fail(site, {"an intercommunicator is no ordered set of ranks; use MPI_Intercomm_merge"});
  if (const Index ranks = group_size(spec.grid.layout, ~Mask{0}); ranks != count_ranks(comm)) {
    fail_on(rank_in(comm), site,
            "typeshard: the mesh does not match the number of processes; start one process for each rank",
            join({"mesh of ", ranks, ranks == 1 ? " rank, " : " ranks, ", count_ranks(comm),
                  count_ranks(comm) == 1 ? " process" : " processes"}));
  }
  // The calls that create a communicator block, so they are made only once every process has arrived.
  Startup::instance().rendezvous(comm, timeout, site);
  if (spec.computes_on_host) require_same_arithmetic(comm, spec.options.reproducible, site);
  // Unlike a duplicate, a split copies none of the program's attributes.
  MPI_Comm own = MPI_COMM_NULL;
  check(MPI_Comm_split(comm, 0, 0, &own), "MPI_Comm_split");
  MPI_Comm_set_errhandler(own, MPI_ERRORS_RETURN);
  auto world = std::make_shared<World>(own, level, timeout, spec.tuning);
  if (spec.computes_on_host) world->shared.heaps().connect(own, world->shared.segment());
  return world;
}

TYPESHARD_COLD inline Ref<Rank> make_process_rank(const std::shared_ptr<World>& world, const LaunchSpec& spec) {
  Ref<Rank> rank =
      spec.make({rank_in(world->comm), spec.grid, spec.options, spec.site}, std::make_unique<MpiTransport>(world));
  rank->schedules().store_all_members();
  if (SharedHeap* heap = world->shared.heaps().own()) rank->heap().take_regions_from(*heap);
  return rank;
}

inline int team_size_of(const LaunchSpec& spec) { return spec.computes_on_host ? checked_threads(spec.options) : 1; }

// The launcher has set the process's affinity, so the threads are not bound further.
inline std::unique_ptr<cpu::Team> start_team(int threads) {
  return std::make_unique<cpu::Team>(threads, cpu::Cores(1, threads).suffice());
}

// An adopted mesh has no end at which to join a team, so the thread keeps the team of its latest mesh. A thread that is
// already a rank of a launch keeps that launch's team.
TYPESHARD_COLD inline void keep_team(int threads) {
  thread_local std::unique_ptr<cpu::Team> kept;
  if (cpu::team_size() == threads || cpu::current_team != kept.get()) return;
  kept.reset();
  if (threads > 1) kept = start_team(threads);
}

[[noreturn]] TYPESHARD_COLD inline void end_job(int rank, const std::exception_ptr& failure) {
  trace_failure(message_of(failure));
  std::fflush(nullptr);
  std::fputs(join({"typeshard: rank ", rank, " failed: ", message_of(failure), "\n"}).c_str(), stderr);
  // Gives the launcher time to pass the message on.
  std::this_thread::sleep_for(std::chrono::milliseconds(100));
  if (!query_flag(MPI_Finalized)) MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
  std::_Exit(EXIT_FAILURE);
}

TYPESHARD_COLD inline void run_job(const LaunchSpec& spec, Body body) {
  const int threads = team_size_of(spec);
  Startup::instance().initialise(checked_timeout(spec.options), spec.site);
  const std::shared_ptr<World> world = open_world(MPI_COMM_WORLD, spec);
  const int index = rank_in(world->comm);
  // Outside the try block: destroying the rank would make the others report its absence instead of the cause.
  Ref<Rank> rank;
  std::optional<TracedRank> traced;
  try {
    traced.emplace(register_job(), index, spec.grid, spec.site);
    const std::unique_ptr<cpu::Team> team = start_team(threads);
    rank = make_process_rank(world, spec);
    rank->bind_to_thread();
    body.call(body.function, arrange_in_order(*rank, spec.grid));
    rank->transport().finish();
  } catch (...) {
    end_job(index, std::current_exception());
  }
  rank->close();
  Process::instance().await_others(*world);
}

}  // namespace typeshard::detail::mpi
