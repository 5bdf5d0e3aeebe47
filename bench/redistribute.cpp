// Times the four collectives under `mpirun -n 2`: bare MPI, typeshard on two processes, and typeshard on two threads.
// redistribute.py drives it. For each line "NAME BYTES" it checks the results and says so. For each 1 that follows, it
// gives every side a turn and prints the three times of a call, in seconds. A 0 ends the case.
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <barrier>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <exception>
#include <functional>
#include <iostream>
#include <memory>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "timing.hpp"
#include "typeshard/mpi.hpp"

namespace {

using namespace typeshard;

struct tp : Axis<"tp", 2> {};
using Pair = Mesh<Cpu, tp>;
// On this shape every piece lies as the bare MPI call leaves it.
using Blocks = Shape<2, 2, dyn>;

constexpr double seconds_per_turn = 0.005;

struct Row {
  Collective kind;
  // Of the whole tensor.
  Index bytes;
};

float value_at(Index i, Index j, Index k) { return static_cast<float>((i * 5 + j * 3 + k) % 509 - 254); }

void require(bool holds, const char* side) {
  if (!holds) throw std::runtime_error(std::string(side) + " gave a wrong result");
}

// One rank's part of a row. Making it is collective, and verifies the result.
struct Contest {
  bench::Work ours;
  // MPI's ways to do the same, on buffers that are as well aligned as ours and in huge pages too.
  std::vector<bench::Work> bare;
  std::function<void(const bench::Work&)> verify_bare;
};

template <class To, class X>
Contest contest_of(const X& x, const std::vector<std::function<void(const float*, float*)>>& calls) {
  const auto expected = tabulate<To>(x.mesh(), x.shape(), value_at);
  const auto is_right = [expected](const auto& y) {
    return std::equal(y.local().data(), y.local().data() + y.local().size(), expected.local().data());
  };
  require(is_right(redistribute<To>(x)), "typeshard");
  auto out = clone(expected);
  float* const result = out.mutable_local().data();
  Contest contest{[x] { redistribute<To>(x); },
                  {},
                  [=](const bench::Work& call) {
                    std::fill_n(result, out.local().size(), NAN);
                    call();
                    require(is_right(out), "MPI");
                  }};
  for (const auto& call : calls) contest.bare.emplace_back([call, in = x.local().data(), result] { call(in, result); });
  return contest;
}

Contest contest_of(const Pair& mesh, const Row& row) {
  const int count = static_cast<int>(row.bytes / 4);
  const Blocks shape{count / 4};
  MPI_Comm all = MPI_COMM_WORLD;
  if (row.kind == Collective::all_gather) {
    return contest_of<Replicate>(tabulate<Shard<0>>(mesh, shape, value_at), {[=](const float* in, float* out) {
                                   MPI_Allgather(in, count / 2, MPI_FLOAT, out, count / 2, MPI_FLOAT, all);
                                 }});
  }
  if (row.kind == Collective::all_to_all) {
    return contest_of<Shard<1>>(tabulate<Shard<0>>(mesh, shape, value_at), {[=](const float* in, float* out) {
                                  MPI_Alltoall(in, count / 4, MPI_FLOAT, out, count / 4, MPI_FLOAT, all);
                                }});
  }
  const float weight = mesh.rank() == 0 ? 3 : -2;
  const auto term = tabulate<Shard<0>>(mesh, Shape<4, 2, dyn>{count / 4},
                                       [=](Index i, Index j, Index k) { return weight * value_at(i % 2, j, k); });
  const auto pending = from_local<Partial<>>(mesh, shape, term.local());
  if (row.kind == Collective::all_reduce) {
    return contest_of<Replicate>(
        pending, {[=](const float* in, float* out) { MPI_Allreduce(in, out, count, MPI_FLOAT, MPI_SUM, all); }});
  }
  const int halves[] = {count / 2, count / 2};
  return contest_of<Shard<0>>(
      pending,
      {[=](const float* in, float* out) { MPI_Reduce_scatter_block(in, out, count / 2, MPI_FLOAT, MPI_SUM, all); },
       [=](const float* in, float* out) { MPI_Reduce_scatter(in, out, halves, MPI_FLOAT, MPI_SUM, all); }});
}

// The first calls take the caches back from the side before, and let the scheduler spread the two ranks.
double turn(const bench::Work& work, std::int64_t calls) {
  bench::seconds_per_call(work, calls / 2 + 1);
  return bench::seconds_per_call(work, calls);
}

// Two ranks on threads, which sleep between their turns.
class Threads {
 public:
  explicit Threads(const Row& row)
      : launcher_([this, row] { launch<Pair>([&](const Pair& mesh) { attend(mesh, row); }); }) {
    gate_.arrive_and_wait();
  }
  Threads(const Threads&) = delete;
  Threads& operator=(const Threads&) = delete;
  ~Threads() {
    calls_ = 0;
    gate_.arrive_and_wait();
    launcher_.join();
  }

  double take_turn(std::int64_t calls) {
    calls_ = calls;
    for (std::atomic<int>& core : cores_) core = -1;
    gate_.arrive_and_wait();
    gate_.arrive_and_wait();
    return seconds_;
  }

 private:
  void attend(const Pair& mesh, const Row& row) {
    const bench::Work work = contest_of(mesh, row).ours;
    gate_.arrive_and_wait();
    for (gate_.arrive_and_wait(); calls_ > 0; gate_.arrive_and_wait()) {
      await_own_core(mesh.rank());
      const double seconds = turn(work, calls_);
      if (mesh.rank() == 0) seconds_ = seconds;
      gate_.arrive_and_wait();
    }
  }

  // Threads that wake together may land on one core, and the scheduler takes longer than a turn to part them.
  void await_own_core(Index rank) {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(100);
    do {
      cores_[rank] = sched_getcpu();
    } while ((cores_[1 - rank] < 0 || cores_[0] == cores_[1]) && std::chrono::steady_clock::now() < deadline);
  }

  std::barrier<> gate_{3};
  std::atomic<int> cores_[2];
  std::int64_t calls_ = 0;
  double seconds_ = 0;
  std::thread launcher_;
};

// MPI's own barrier would spin on a core that the threads need.
void sleep_until_both_are_here() {
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Ibarrier(MPI_COMM_WORLD, &request);
  for (int done = 0; MPI_Test(&request, &done, MPI_STATUS_IGNORE), done == 0;) {
    std::this_thread::sleep_for(std::chrono::milliseconds(4));
  }
  MPI_Barrier(MPI_COMM_WORLD);
}

std::int64_t calls_for(const bench::Work& work) {
  for (std::int64_t calls = 1;; calls *= 2) {
    double seconds = turn(work, calls) * static_cast<double>(calls);
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MIN, MPI_COMM_WORLD);
    if (seconds >= seconds_per_turn) return calls;
  }
}

// Rank 0's `value`, for which the other rank sleeps.
std::int64_t agreed(std::int64_t value) {
  sleep_until_both_are_here();
  MPI_Bcast(&value, 1, MPI_INT64_T, 0, MPI_COMM_WORLD);
  return value;
}

// 0 at the end of the input.
std::int64_t next_number(const Pair& mesh) {
  std::int64_t number = 0;
  if (mesh.rank() == 0) std::cin >> number;
  return agreed(number);
}

Collective next_kind(const Pair& mesh) {
  std::string name;
  if (mesh.rank() == 0) std::cin >> name;
  Collective kind = Collective::none;
  if (name == "all-gather") kind = Collective::all_gather;
  if (name == "all-to-all") kind = Collective::all_to_all;
  if (name == "all-reduce") kind = Collective::all_reduce;
  if (name == "reduce-scatter") kind = Collective::reduce_scatter;
  return static_cast<Collective>(agreed(static_cast<std::int64_t>(kind)));
}

void serve(const Pair& mesh, const Row& row) {
  const Contest contest = contest_of(mesh, row);
  for (const bench::Work& call : contest.bare) contest.verify_bare(call);
  std::vector<bench::Work> sides = contest.bare;
  sides.push_back(contest.ours);
  std::vector<std::int64_t> calls(sides.size());
  std::transform(sides.begin(), sides.end(), calls.begin(), calls_for);
  const auto threads = mesh.rank() == 0 ? std::make_unique<Threads>(row) : nullptr;
  if (threads) std::cout << "right" << '\n';
  while (next_number(mesh) > 0) {
    std::vector<double> seconds(sides.size());
    std::transform(sides.begin(), sides.end(), calls.begin(), seconds.begin(), turn);
    if (!threads) continue;
    const double bare = *std::min_element(seconds.begin(), seconds.end() - 1);
    const double on_threads = threads->take_turn(calls.back());
    std::cout << bare << ' ' << seconds.back() << ' ' << on_threads << '\n';
  }
}

}  // namespace

int main(int argc, char** argv) try {
  // With no support for threads MPI takes no locks, which is its fastest. Our threads never call it.
  MPI_Init(&argc, &argv);
  std::cout << std::unitbuf;
  mpi::launch<Pair>([&](const Pair& mesh) {
    char version[MPI_MAX_LIBRARY_VERSION_STRING] = {};
    int length = 0;
    MPI_Get_library_version(version, &length);
    if (mesh.rank() == 0) std::cout << std::string(version, std::strcspn(version, ",\n")) << '\n';
    for (Collective kind = next_kind(mesh); kind != Collective::none; kind = next_kind(mesh)) {
      serve(mesh, {kind, next_number(mesh)});
    }
  });
  MPI_Finalize();
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
