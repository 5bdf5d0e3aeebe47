// Whole programs on MPI, one for each argument, for what only the outside of a job can check.
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "typeshard/mpi.hpp"

namespace {

using namespace typeshard;

struct dp : Axis<"dp"> {};
struct tp : Axis<"tp"> {};
struct fixed : Axis<"fixed", 3> {};
using Line = Mesh<Cpu, tp>;
using Plane = Mesh<Cpu, dp, tp>;
using Three = Mesh<Cpu, fixed>;

void require(bool holds, const char* what) {
  if (!holds) throw std::logic_error(std::string("not so: ") + what);
}

template <class F>
void require_error(const char* words, F&& action) {
  try {
    action();
  } catch (const Error& error) {
    return require(std::string(error.what()).find(words) != std::string::npos, error.what());
  }
  require(false, words);
}

float ramp(Index i) { return static_cast<float>(i % 1000); }

template <class M>
auto pieces(const M& mesh, Index count) {
  return tabulate<Shard<0>>(mesh, Shape<dyn>{count}, ramp);
}

template <class M>
void gather(const M& mesh, Index count = 10) {
  require(to_vector(pieces(mesh, count)).back() == ramp(count - 1), "the gather is right");
}

int process() { return detail::mpi::rank_in(MPI_COMM_WORLD); }
int processes() { return detail::mpi::count_ranks(MPI_COMM_WORLD); }

// Rank 0 is in a collective and rank 2 is busy when rank 1 does this.
void interrupt(void (*action)()) {
  mpi::launch<Three>([&](const Three& mesh) {
    gather(mesh);
    if (mesh.rank() == 1) action();
    if (mesh.rank() == 2) std::this_thread::sleep_for(std::chrono::minutes(10));
    gather(mesh);
  });
}

void use_threads() {
  using detail::cpu::team_size;
  const auto body = [](const Three& mesh) {
    require(team_size() == 2, "a launch has its threads");
    gather(mesh, 300001);
  };
  require_error("threads is from 1 to 1024", [&] { mpi::launch<Three>(body, {.threads = 0}); });
  mpi::launch<Three>(body, {.threads = 2});
  require(team_size() == 1, "they end with it");
  for (const int threads : {3, 1, 2}) {
    gather(mpi::adopt<Line>(MPI_COMM_WORLD, {3}, {.threads = threads}), 300001);
    require(team_size() == threads, "the latest adopted mesh has its threads");
  }
}

void launch_often(int ranks) {
  for (int i = 0; i < 20; ++i) {
    std::optional<Line> kept;
    mpi::launch<Line>({ranks}, [&](const Line& mesh) {
      require(mesh.rank() == process(), "ranks are in the order of the processes");
      gather(kept.emplace(mesh));
    });
    require_error("after its launch ended", [&] { gather(*kept); });
  }
}

void adopt_beside_own_messages() {
  MPI_Comm reversed = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, 0, -process(), &reversed);
  const int self = processes() - 1 - process();
  int received = -1;
  MPI_Request anything = MPI_REQUEST_NULL;
  MPI_Irecv(&received, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, reversed, &anything);
  {
    const Three mesh = mpi::adopt<Three>(reversed);
    require(mesh.rank() == self, "ranks are in the communicator's order");
    // A slow rank makes the others send control messages.
    if (self == 0) std::this_thread::sleep_for(std::chrono::milliseconds(300));
    gather(mesh);
  }
  MPI_Send(&self, 1, MPI_INT, (self + 1) % 3, 7, reversed);
  MPI_Wait(&anything, MPI_STATUS_IGNORE);
  require(received == (self + 2) % 3, "a receive of anything gets the program's own message");

  const auto x = pieces(mpi::adopt<Line>(reversed, {3}), 10);
  MPI_Comm_free(&reversed);
  require(to_vector(x)[9] == 9, "a tensor keeps its mesh, which outlives the communicator");
}

// Rank 1 cannot come to the collective unless rank 0, which is in it, lets MPI finish a send.
void advance_own_messages(const Line& mesh) {
  std::vector<float> scattered(1 << 21);
  MPI_Datatype alternate = MPI_DATATYPE_NULL;
  MPI_Type_vector(1 << 20, 1, 2, MPI_FLOAT, &alternate);
  MPI_Type_commit(&alternate);
  MPI_Request request = MPI_REQUEST_NULL;
  if (mesh.rank() == 0) MPI_Isend(scattered.data(), 1, alternate, 1, 0, MPI_COMM_WORLD, &request);
  if (mesh.rank() == 1) MPI_Recv(scattered.data(), 1, alternate, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  start_redistribute<Replicate>(pieces(mesh, 10)).wait();
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  MPI_Type_free(&alternate);
}

std::thread::id only_mpi_thread;

void adopt_at(int level) {
  require_error("MPI is not initialised", [] { mpi::adopt<Three>(MPI_COMM_WORLD); });
  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, level, &provided);
  if (provided != MPI_THREAD_MULTIPLE) only_mpi_thread = std::this_thread::get_id();
  require_error("mesh of 5 ranks, 3 processes", [] { mpi::adopt<Line>(MPI_COMM_WORLD, {5}); });
  require_error("MPI_COMM_NULL", [] { mpi::adopt<Line>(MPI_COMM_NULL, {1}); });
  adopt_beside_own_messages();
  for (int i = 0; i < 50; ++i) gather(mpi::adopt<Line>(MPI_COMM_WORLD, {3}));
  {
    const Line mesh = mpi::adopt<Line>(MPI_COMM_WORLD, {3});
    require_error("ranks disagree", [&] { start_redistribute<Replicate>(pieces(mesh, 5 + mesh.rank())).wait(); });
  }
  std::thread([mesh = mpi::adopt<Line>(MPI_COMM_WORLD, {3})] {}).join();

  const Line mesh = mpi::adopt<Line>(MPI_COMM_WORLD, {3});
  advance_own_messages(mesh);
  const auto x = pieces(mesh, 500000);
  auto started = start_redistribute<Replicate>(x);
  const bool overlaps = provided != MPI_THREAD_SINGLE;
  if (overlaps && mesh.rank() == 0) MPI_Recv(nullptr, 0, MPI_BYTE, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  require(started.wait().local().data()[499999] == 999, "a started gather is right");
  if (overlaps && mesh.rank() == 1) MPI_Send(nullptr, 0, MPI_BYTE, 0, 0, MPI_COMM_WORLD);

  started = start_redistribute<Replicate>(x);
  MPI_Finalize();
  require(started.wait().local().data()[499999] == 999, "MPI_Finalize finishes what was started");
  require_error("after MPI_Finalize", [&] { to_vector(x); });
  require_error("has been finalised", [] { mpi::launch<Three>([](const Three&) {}); });
}

// Every kind of collective, on whole numbers, whose sums do not depend on their order.
std::vector<float> exercise(const Plane& mesh) {
  const Shape<dyn, dyn> shape{301, 203};
  const auto x = tabulate<Shard<0>, Shard<1>>(mesh, shape, [](Index i, Index j) { return ramp(7 * i + j); });
  std::vector<float> term(std::size_t{301} * 203);
  for (std::size_t i = 0; i < term.size(); ++i) term[i] = ramp(static_cast<Index>(i) * (mesh.rank() + 1)) - 500;
  const auto pending = from_local<Partial<>, Partial<>>(mesh, shape, View{term.data(), LocalShape<301, 203>{}});
  std::vector<float> seen;
  const auto keep = [&](const auto& y) {
    seen.insert(seen.end(), y.local().data(), y.local().data() + y.local().size());
  };
  keep(redistribute<Replicate, Replicate>(x));
  keep(redistribute<Shard<1>, Shard<0>>(x));
  keep(redistribute<Shard<1>, Replicate>(redistribute<Shard<0>, Replicate>(x)));
  keep(redistribute<Shard<0>, Shard<0>>(pending));
  keep(start_redistribute<Replicate, Replicate>(pending).wait());
  return seen;
}

long long bytes_received_on_link() {
  MPI_Barrier(MPI_COMM_WORLD);
  std::ifstream counters("/proc/self/net/dev");
  long long bytes = 0;
  for (std::string word; counters >> word;) {
    if (word == "link0:") counters >> bytes;
  }
  MPI_Barrier(MPI_COMM_WORLD);
  return bytes;
}

void two_hosts() {
  std::vector<std::vector<float>> on_threads(4);
  launch<Plane>({2, 2}, [&](const Plane& mesh) { on_threads[detail::to_size(mesh.rank())] = exercise(mesh); });
  mpi::launch<Plane>({2, 2}, [&](const Plane& mesh) {
    require(exercise(mesh) == on_threads[detail::to_size(mesh.rank())], "processes get the threads' results");
  });
  mpi::launch<Line>({4}, [&](const Line& mesh) {
    constexpr Index count = Index{1} << 23;
    const auto measure = [&](const char* name, const auto& x, Index least) {
      const long long before = bytes_received_on_link();
      require(redistribute<Replicate>(x).local().data()[count - 1] == ramp(count - 1), name);
      const double ratio = static_cast<double>(bytes_received_on_link() - before) / static_cast<double>(least);
      if (mesh.rank() % 2 == 0) std::printf("%s: rank %d's host got %.4f of the least\n", name, mesh.rank(), ratio);
      require(ratio >= 1 && ratio <= 1.1, "the link carries the least bytes, within 10%");
    };
    measure("all-gather", pieces(mesh, count), 4 * count / 2);
    measure("all-reduce", redistribute<Partial<>>(pieces(mesh, count)), 4 * count);
  });
}

// Of two processes, one sends the other more than 2^31 elements. Needs 13 GiB.
void beyond_int(int domain) {
  constexpr Index count = (Index{1} << 31) + 12345;
  const LaunchOptions options;
  auto wanted = detail::mpi::launch_spec<Line>(detail::Sizes(2).applied_to(detail::MeshTraits<Line>::grid, -1, {}),
                                               options, {"a test", detail::SourceLocation{}});
  wanted.tuning.domain = domain;
  const Line mesh = detail::mpi::mesh_on<Line>(MPI_COMM_WORLD, wanted);
  const auto value = [](Index i) { return __builtin_bit_cast(bf16, static_cast<std::uint16_t>(i + (i >> 19))); };
  const auto x = tabulate<Shard<0>>(mesh, Shape<1, count>{}, [&](Index, Index j) { return value(j); });
  const auto whole = redistribute<Replicate>(x);
  const bf16* data = whole.local().data();
  Index wrong = 0;
  for (Index i = 0; i < count; ++i) wrong += data[i].bits != value(i).bits ? 1 : 0;
  require(wrong == 0, "every element arrives");
}

// Rank 1 comes after the others have given up. All get the error, and can then try again.
void adopt_late() {
  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided);
  MPI_Barrier(MPI_COMM_WORLD);
  if (process() == 1) std::this_thread::sleep_for(std::chrono::milliseconds(1500));
  require_error("timed out", [] { mpi::adopt<Line>(MPI_COMM_WORLD, {3}, {.timeout = 0.2}); });
  gather(mpi::adopt<Line>(MPI_COMM_WORLD, {3}));
  MPI_Finalize();
}

// The job must end although the program carries on, and exits with status 0.
void launch_without_one() {
  try {
    mpi::launch<Three>([](const Three&) {}, {.timeout = 0.2});
  } catch (const Error& error) {
    std::fprintf(stderr, "caught: %s\n", error.what());
  }
}

// Every process is stopped for longer than the timeout, while the others wait for rank 1.
void suspend(const Three& mesh) {
  gather(mesh);
  const pid_t self = getpid();
  const pid_t child = fork();
  if (child == 0) {
    usleep(100000);
    kill(self, SIGSTOP);
    usleep(2000000);
    _exit(kill(self, SIGCONT));
  }
  if (mesh.rank() == 1) {
    waitpid(child, nullptr, 0);
    usleep(100000);
  }
  gather(mesh);
}

void run(const std::string& job) {
  if (job == "late") return adopt_late();
  if (job == "absent") return launch_without_one();
  if (job == "absent-later") {
    mpi::launch<Three>([](const Three&) {});
    if (process() == 1) std::this_thread::sleep_for(std::chrono::minutes(10));
    return launch_without_one();
  }
  if (job == "suspended") return mpi::launch<Three>(suspend, {.timeout = 1.5});
  if (job == "from-thread") return std::thread(launch_often, 3).join();
  if (job == "throw") return interrupt([] { throw std::runtime_error("the disk is full"); });
  if (job == "kill") return interrupt([] { std::raise(SIGKILL); });
  if (job == "alone") return launch_often(1);
  if (job == "often") return launch_often(3);
  if (job == "threads") return use_threads();
  if (job == "two-hosts") return two_hosts();
  if (job == "disagree") return mpi::launch<Three>([](const Three& mesh) { gather(mesh, mesh.rank() == 2 ? 4 : 8); });
  if (job == "fail-between") {
    launch_often(3);
    require(process() != 1, "the file is there");
    return launch_often(3);
  }
  if (job == "initialised" || job == "beyond-int") {
    MPI_Init(nullptr, nullptr);
    if (job == "initialised") launch_often(3);
    if (job == "beyond-int") beyond_int(0);
    if (job == "beyond-int") beyond_int(process());
    return require(MPI_Finalize() == MPI_SUCCESS, "the program finalises MPI");
  }
  const std::map<std::string, int> levels{
      {"single", MPI_THREAD_SINGLE}, {"funneled", MPI_THREAD_FUNNELED}, {"multiple", MPI_THREAD_MULTIPLE}};
  adopt_at(levels.at(job));
}

}  // namespace

// Every wait that lasts calls this, so it shows which threads call MPI.
// NOLINTNEXTLINE(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
int MPI_Iprobe(int rank, int tag, MPI_Comm comm, int* found, MPI_Status* status) {
  if (only_mpi_thread != std::thread::id{} && only_mpi_thread != std::this_thread::get_id()) std::abort();
  return PMPI_Iprobe(rank, tag, comm, found, status);
}

// NOLINTNEXTLINE(readability-identifier-naming)
int MPI_Finalize() {
  if (!detail::mpi::query_flag(MPI_Is_thread_main)) std::abort();
  return PMPI_Finalize();
}

int main(int argc, char** argv) {
  try {
    run(argc > 1 ? argv[1] : "");
  } catch (const std::exception& error) {
    std::fprintf(stderr, "main caught: %s\n", error.what());
    return 1;
  }
  std::puts("finished");
  return 0;
}
