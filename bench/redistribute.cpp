// Times the four collectives under `mpirun -n 2`: bare MPI, typeshard on two processes, and typeshard on two threads.
#include <algorithm>
#include <barrier>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <functional>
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

constexpr int rounds = 11;
constexpr double seconds_per_turn = 0.005;

struct Row {
  const char* name;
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
      : launcher_([this, row] { launch<Pair>([&](const Pair& mesh) { serve(mesh, row); }); }) {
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
    gate_.arrive_and_wait();
    gate_.arrive_and_wait();
    return seconds_;
  }

 private:
  void serve(const Pair& mesh, const Row& row) {
    const bench::Work work = contest_of(mesh, row).ours;
    gate_.arrive_and_wait();
    for (gate_.arrive_and_wait(); calls_ > 0; gate_.arrive_and_wait()) {
      const double seconds = turn(work, calls_);
      if (mesh.rank() == 0) seconds_ = seconds;
      gate_.arrive_and_wait();
    }
  }

  std::barrier<> gate_{3};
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

struct Times {
  double bare, processes, threads;
};

// Right on rank 0.
Times measure(const Pair& mesh, const Row& row) {
  const Contest contest = contest_of(mesh, row);
  for (const bench::Work& call : contest.bare) contest.verify_bare(call);
  std::vector<bench::Work> sides = contest.bare;
  sides.push_back(contest.ours);
  std::vector<std::int64_t> calls(sides.size());
  std::transform(sides.begin(), sides.end(), calls.begin(), calls_for);
  const auto threads = mesh.rank() == 0 ? std::make_unique<Threads>(row) : nullptr;
  std::vector<std::vector<double>> samples(sides.size() + 1);
  for (int round = 0; round < rounds; ++round) {
    sleep_until_both_are_here();
    for (std::size_t i = 0; i < sides.size(); ++i) samples[i].push_back(turn(sides[i], calls[i]));
    samples.back().push_back(threads ? threads->take_turn(calls.back()) : 0);
  }
  sleep_until_both_are_here();
  std::vector<double> medians(samples.size());
  std::transform(samples.begin(), samples.end(), medians.begin(), bench::median);
  return {*std::min_element(medians.begin(), medians.end() - 2), medians.end()[-2], medians.back()};
}

void report(const Pair& mesh, const char* label, Index bytes) {
  const Row rows[] = {{"all-gather", Collective::all_gather, bytes},
                      {"all-to-all", Collective::all_to_all, bytes},
                      {"all-reduce", Collective::all_reduce, bytes},
                      {"reduce-scatter", Collective::reduce_scatter, bytes}};
  double processes = 1;
  double threads = 1;
  for (const Row& row : rows) {
    const Times t = measure(mesh, row);
    if (mesh.rank() != 0) continue;
    std::printf("%-15s %-7s %12.2f %12.2f %6.2fx %12.2f %6.2fx\n", row.name, label, t.bare * 1e6, t.processes * 1e6,
                t.bare / t.processes, t.threads * 1e6, t.bare / t.threads);
    processes *= t.bare / t.processes;
    threads *= t.bare / t.threads;
  }
  if (mesh.rank() != 0) return;
  std::printf("%-15s %-7s %32.2fx %19.2fx\n\n", "geometric mean", label, std::pow(processes, 0.25),
              std::pow(threads, 0.25));
  std::fflush(stdout);
}

}  // namespace

// The arguments, if any, choose among the sizes 4K, 1M and 64M.
int main(int argc, char** argv) try {
  // With no support for threads MPI takes no locks, which is its fastest. Our threads never call it.
  MPI_Init(&argc, &argv);
  const auto is_chosen = [&](const std::string& size) { return argc == 1 || std::count(argv + 1, argv + argc, size); };
  mpi::launch<Pair>([&](const Pair& mesh) {
    if (mesh.rank() == 0) {
      std::printf("fp32, sizes of the whole tensor, medians of %d turns; ratios are MPI's time over ours\n", rounds);
      std::printf("%-23s %12s %20s %20s\n", "", "bare MPI, us", "2 processes, us", "2 threads, us");
    }
    if (is_chosen("4K")) report(mesh, "4 KiB", Index{4} << 10);
    if (is_chosen("1M")) report(mesh, "1 MiB", Index{1} << 20);
    if (is_chosen("64M")) report(mesh, "64 MiB", Index{64} << 20);
  });
  MPI_Finalize();
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
