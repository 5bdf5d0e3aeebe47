// A launch and its settings: runs a function on one thread for each rank, and rethrows the first failure in the caller.
#pragma once

#include <atomic>
#include <cstdlib>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "typeshard/backend/cpu/cores.hpp"
#include "typeshard/backend/cpu/team.hpp"
#include "typeshard/comm/threads/transport.hpp"
#include "typeshard/core/error.hpp"
#include "typeshard/runtime/rank.hpp"
#include "typeshard/runtime/trace.hpp"
#include "typeshard/sharding/placements.hpp"

namespace typeshard {
namespace detail {

TYPESHARD_COLD inline double timeout_from_environment() {
  const char* text = std::getenv("TYPESHARD_TIMEOUT");
  if (text == nullptr || *text == '\0') return 600;
  char* end = nullptr;
  const double seconds = std::strtod(text, &end);
  if (*end != '\0' || !(seconds > 0)) fail({"TYPESHARD_TIMEOUT is a positive number of seconds, not \"", text, "\""});
  return seconds;
}

TYPESHARD_COLD inline bool check_from_environment() {
  const char* text = std::getenv("TYPESHARD_CHECK");
  if (text == nullptr || *text == '\0') return false;
  if (text[1] != '\0' || (*text != '0' && *text != '1')) fail({"TYPESHARD_CHECK is 0 or 1, not \"", text, "\""});
  return *text == '1';
}

inline constexpr int max_team_size = 1024;

TYPESHARD_COLD inline int threads_from_environment() {
  const char* text = std::getenv("TYPESHARD_THREADS");
  if (text == nullptr || *text == '\0') return 1;
  char* end = nullptr;
  const long threads = std::strtol(text, &end, 10);
  if (*end != '\0' || threads < 1 || threads > max_team_size)
    fail({"TYPESHARD_THREADS is a whole number from 1 to ", max_team_size, ", not \"", text, "\""});
  return static_cast<int>(threads);
}

}  // namespace detail

struct CudaOptions;

/// The last argument of `launch`.
struct LaunchOptions {
  /// Seconds that a rank waits for a peer before every rank fails. Defaults to `TYPESHARD_TIMEOUT`, or 600.
  double timeout = detail::timeout_from_environment();
  /// Makes every operation a collective that verifies that scalars, keys, sizes and replicated data are equal
  /// across ranks. Slow. Defaults to `TYPESHARD_CHECK=1`.
  bool check = detail::check_from_environment();
  /// Settings for a `Cuda` mesh, from <typeshard/cuda.hpp>. Other devices ignore them.
  const CudaOptions* cuda = nullptr;
  /// The threads on which each rank of a `Cpu` mesh computes, from 1 to 1024. Results do not depend on it. Defaults to
  /// `TYPESHARD_THREADS`, or 1.
  int threads = detail::threads_from_environment();
  /// Lets `linear` on a `Cpu` mesh round a float input to bf16, where the weight is bf16 and the processor gains by it.
  /// Sums and results stay floats.
  bool bf16_products = false;
  /// With `true`, results and gradients have the same bits on any mesh. Needs <typeshard/reproducible.hpp>, and a `Cpu`
  /// mesh.
  detail::ReproducibleOption reproducible{};
};

namespace detail {

// Caps the timeout at a year, which keeps clocks from overflowing.
inline double checked_timeout(const LaunchOptions& options) {
  if (!(options.timeout > 0)) fail({"LaunchOptions::timeout is a positive number of seconds"});
  return options.timeout < 3.2e7 ? options.timeout : 3.2e7;
}

inline int checked_threads(const LaunchOptions& options) {
  if (options.threads < 1 || options.threads > max_team_size)
    fail({"LaunchOptions::threads is from 1 to ", max_team_size, ", not ", options.threads});
  return options.threads;
}

inline constexpr Index max_threads = 4096;

// The user's function, type-erased.
struct Body {
  void (*call)(void* function, const DeviceMesh& mesh);
  void* function;
};

// `declared` with the sizes given at run time. `rank` is for the message.
TYPESHARD_COLD inline Grid sized_grid(Grid declared, const Index* sizes, int count, int rank, const CallSite& site) {
  const Status status = rules::mesh_sizes(declared.layout, sizes, count, true);
  if (!status.ok()) refuse(rank, site, status, declared.names);
  for (int a = 0; a < count; ++a) declared.layout.size[a] = sizes[a];
  return declared;
}

// The mesh of all the launch's ranks, in rank order.
TYPESHARD_COLD inline const DeviceMesh& arrange_in_order(Rank& rank, const Grid& grid) {
  std::vector<int> order(to_size(group_size(grid.layout, ~Mask{0})));
  for (std::size_t i = 0; i < order.size(); ++i) order[i] = static_cast<int>(i);
  return rank.intern_mesh(grid, order);
}

struct RankInfo {
  int index;
  const Grid& grid;
  const LaunchOptions& options;
  const CallSite& site;
  // Shared by all ranks if they are threads of one process, and else null.
  std::mutex* process_mutex = nullptr;
};

// Makes a rank on some device, given the launch's host-memory transport.
using MakeRank = Ref<Rank> (*)(const RankInfo& info, std::unique_ptr<Transport> host);

// A device whose memory the host transport cannot access specialises this.
template <Device D>
TYPESHARD_COLD Ref<Rank> make_rank(const RankInfo& info, std::unique_ptr<Transport> host) {
  Ref<Rank> rank(new Rank(info.index, info.options.check, Backend<D>::make_queue(), std::move(host)));
  rank->allow_rounding(info.options.bf16_products);
  if (const auto make = info.options.reproducible.make) rank->make_reproducible(make(*rank, info.site));
  return rank;
}

// For the other devices' `make_rank`.
inline void refuse_if_reproducible(const RankInfo& info, const char* device) {
  if (info.options.reproducible) fail(info.site, {"reproducible mode runs on a Cpu mesh only, not on ", device});
}

// What the threads of one launch share.
struct ThreadLaunch {
  TYPESHARD_COLD static void run(const Grid& grid, const LaunchOptions& options, MakeRank make, bool computes_on_host,
                                 Body body, const CallSite& site) {
    const Index ranks = group_size(grid.layout, ~Mask{0});
    if (ranks > max_threads)
      fail(site, {"launch starts at most ", max_threads, " threads: the mesh has ", ranks, " ranks"});
    if (computes_on_host && ranks * checked_threads(options) > max_threads) {
      fail(site, {"launch starts at most ", max_threads, " threads: the mesh has ", ranks, " ranks of ",
                  options.threads, " threads each"});
    }
    ThreadLaunch launch{grid, options, site, make, body, computes_on_host, static_cast<int>(ranks)};
    const FixedArray<std::thread> threads(to_size(ranks));
    int index = 0;
    for (; index < ranks; ++index) {
      try {
        threads[to_size(index)] = std::thread(Task{run_task, &launch, index});
      } catch (const std::exception& error) {
        launch.record_failure(failure_of(join({"typeshard: cannot start rank ", index, ": ", error.what()})), index);
        break;
      }
    }
    if (index == ranks) launch.world.report_if_stuck();
    for (std::thread& thread : threads) {
      if (thread.joinable()) thread.join();
    }
    if (launch.has_failed) std::rethrow_exception(launch.world.first_failure());
  }

  static void run_task(void* launch, int index) { static_cast<ThreadLaunch*>(launch)->run_rank(index); }

  TYPESHARD_COLD void run_rank(int index) {
    const TracedRank traced(trace_id, index, grid, site);
    Ref<Rank> rank;
    try {
      if (computes_on_host) cores.bind_rank(index);
      const cpu::Team team(team_size, cores.suffice());
      rank = make({index, grid, options, site, &process_mutex},
                  std::unique_ptr<Transport>(new ThreadTransport(world, index)));
      rank->bind_to_thread();
      rank->share_orders(orders);
      body.call(body.function, arrange_in_order(*rank, grid));
      rank->transport().finish();
    } catch (...) {
      record_failure(std::current_exception(), index);
    }
    if (rank) rank->close();
    world.mark_returned(index);
  }

  TYPESHARD_COLD void record_failure(const std::exception_ptr& failure, int index) {
    trace_failure(message_of(failure));
    world.fail(failure, join({"typeshard: rank ", index, " failed: ", message_of(failure)}));
    has_failed = true;
  }

  const Grid& grid;
  const LaunchOptions& options;
  const CallSite& site;
  MakeRank make;
  Body body;
  bool computes_on_host;
  int ranks;
  int team_size = computes_on_host ? options.threads : 1;
  cpu::Cores cores{ranks, team_size};
  ThreadWorld world{ranks, checked_timeout(options), cores.suffice()};
  std::mutex process_mutex{};
  SharedOrders orders{};
  Index trace_id = TraceFile::register_launch();
  std::atomic<bool> has_failed{false};
};

}  // namespace detail
}  // namespace typeshard
