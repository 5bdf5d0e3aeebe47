// The threads of a rank: how loops are shared out, how they fail, and where the threads are put.
#include <sched.h>
#include <unistd.h>

#include <atomic>
#include <cfenv>
#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "support/ranks.hpp"

namespace {

using namespace typeshard;
using detail::to_size;
using detail::cpu::Cores;
using detail::cpu::in_parallel;
using detail::cpu::Team;
using detail::cpu::team_size;
using support::error_of;
using support::mentions;
using HostLine = Mesh<Cpu, support::tp>;

// Runs `body(i)` on thread i, by holding every part until all have begun.
template <class F>
void on_every_thread(F body) {
  const int threads = team_size();
  std::atomic<int> begun{0};
  in_parallel(threads, 1, [&](Index i, Index) {
    ++begun;
    while (begun < threads) std::this_thread::yield();
    body(i);
  });
}

TEST_CASE("a shared loop covers its range once, in whole grains") {
  for (const int threads : {1, 2, 3, 5}) {
    const Team team(threads, threads <= 2);
    CHECK(team_size() == threads);
    for (const Index count : {0, 1, 2, 7, 16, 17, 100}) {
      for (const Index grain : {1, 3, 16, 200}) {
        std::vector<int> visits(to_size(count));
        std::atomic<int> parts{0};
        std::atomic<int> misfits{0};
        in_parallel(count, grain, [&](Index begin, Index end) {
          ++parts;
          if (begin >= end || begin % grain != 0 || (end % grain != 0 && end != count)) ++misfits;
          for (Index i = begin; i < end; ++i) ++visits[to_size(i)];
        });
        CHECK(visits == std::vector<int>(to_size(count), 1));
        CHECK(misfits == 0);
        CHECK(parts == detail::min(threads, detail::ceil_div(count, grain)));
      }
    }
  }
  CHECK(team_size() == 1);
}

TEST_CASE("a team's threads wake from sleep, and a loop inside a loop stays on its thread") {
  const std::chrono::microseconds asleep(2 * detail::microseconds_awake);
  for (const bool has_cores : {false, true}) {
    const Team team(3, has_cores);
    std::this_thread::sleep_for(asleep);
    std::vector<Index> inner(3);
    on_every_thread([&](Index i) {
      // The leader falls asleep too.
      if (i == 2) std::this_thread::sleep_for(asleep);
      in_parallel(50, 1, [&](Index begin, Index end) { inner[to_size(i)] = (end - begin) * team_size(); });
    });
    CHECK(inner == std::vector<Index>(3, 50));
  }
}

TEST_CASE("the earliest part's exception reaches the leader, and the team goes on") {
  const Team team(4, false);
  for (const Index first : {3, 1, 0}) {
    const auto throwing = [&](Index i) {
      if (i >= first) throw Error(std::to_string(i));
    };
    CHECK(error_of([&] { on_every_thread(throwing); }) == std::to_string(first));
    CHECK(team_size() == 4);
  }
  CHECK_NOTHROW(on_every_thread([](Index) {}));
}

TEST_CASE("workers round as their leader does at the time") {
  const Team team(3, false);
  for (const int mode : {FE_UPWARD, FE_TONEAREST}) {
    std::fesetround(mode);
    std::vector<int> grew(3);
    on_every_thread([&](Index i) {
      const volatile float tiny = 1e-20F;
      grew[to_size(i)] = 1 + tiny > 1 ? 1 : 0;
    });
    CHECK(grew == std::vector<int>(3, mode == FE_UPWARD ? 1 : 0));
  }
}

TEST_CASE("launch gives each rank its threads, and refuses bad numbers of them") {
  LaunchOptions options;
  options.threads = 3;
  const auto failing = [](const HostLine& mesh) {
    CHECK(team_size() == 3);
    on_every_thread([&](Index i) {
      if (mesh.rank() == 1 && i == 2) throw std::range_error("in a worker");
    });
  };
  CHECK_THROWS_AS(launch<HostLine>({2}, failing, options), std::range_error);

  const auto refusal = [&](Index ranks, int threads) {
    options.threads = threads;
    return error_of([&] { launch<HostLine>({ranks}, failing, options); });
  };
  CHECK(mentions(refusal(2, 0), "LaunchOptions::threads is from 1 to 1024, not 0"));
  CHECK(mentions(refusal(2, 1025), "not 1025"));
  CHECK(mentions(refusal(5, 1000), "at most 4096 threads: the mesh has 5 ranks of 1000 threads each"));

  const char* set = std::getenv("TYPESHARD_THREADS");
  const std::string before = set != nullptr ? set : "";
  for (const char* bad : {"0", "-2", "two", "2.5", "4 ", "99999999999999999999"}) {
    setenv("TYPESHARD_THREADS", bad, 1);
    CHECK(mentions(error_of([] { return LaunchOptions{}; }), std::string("from 1 to 1024, not \"") + bad));
  }
  setenv("TYPESHARD_THREADS", "12", 1);
  CHECK(LaunchOptions{}.threads == 12);
  setenv("TYPESHARD_THREADS", before.c_str(), 1);
}

TEST_CASE("copies that a team shares out give what one thread's do") {
  const Team team(3, false);
  const auto loops = [](const std::vector<std::vector<Index>>& nest) {
    detail::Copy copy;
    for (const auto& loop : nest) copy.nest(loop[0], {loop[1], loop[2]});
    copy.offset[0] = 5;
    copy.offset[1] = 3;
    return copy;
  };
  std::vector<std::byte> from(std::size_t{1} << 21U);
  for (std::size_t i = 0; i < from.size(); ++i) from[i] = static_cast<std::byte>(i * i / 7);
  for (const Index size : {2, 4, 8}) {
    for (const detail::Copy& copy :
         {loops({{150001, 1, 1}}), loops({{2, 70000, 80000}, {60001, 1, 1}}), loops({{401, 1, 333}, {333, 401, 1}}),
          loops({{41, 1, 1763}, {43, 1681, 41}, {41, 41, 1}})}) {
      std::vector<std::byte> alone(from.size());
      std::vector<std::byte> shared(from.size());
      detail::cpu::copy_on_host(copy, size, from.data(), alone.data());
      detail::cpu::copy_on_team(copy, size, from.data(), shared.data());
      CHECK((shared == alone));
    }
  }
}

// The files in which Linux would describe a machine.
class MadeUpMachine {
 public:
  struct Node {
    std::string cores;
    int socket;
  };

  explicit MadeUpMachine(const std::vector<Node>& nodes) {
    write("sys/devices/system/node/online", "0-" + std::to_string(nodes.size() - 1));
    for (std::size_t n = 0; n < nodes.size(); ++n) {
      write("sys/devices/system/node/node" + std::to_string(n) + "/cpulist", nodes[n].cores);
      const std::string first = std::to_string(std::strtol(nodes[n].cores.c_str(), nullptr, 10));
      if (nodes[n].cores.empty()) continue;
      write("sys/devices/system/cpu/cpu" + first + "/topology/physical_package_id", std::to_string(nodes[n].socket));
    }
  }
  MadeUpMachine(const MadeUpMachine&) = delete;
  MadeUpMachine& operator=(const MadeUpMachine&) = delete;
  ~MadeUpMachine() { std::filesystem::remove_all(root_); }

  void write(const std::string& path, const std::string& text) const {
    std::filesystem::create_directories((root_ / path).parent_path());
    std::ofstream(root_ / path) << text << '\n';
  }

  // Each rank's cores, or why it has none of its own.
  std::string homes(Index ranks, Index threads, std::size_t first = 0, std::size_t last = 63) const {
    cpu_set_t mask{};
    for (std::size_t i = first; i <= last; ++i) CPU_SET(i, &mask);
    const Cores cores(ranks, threads, mask, root_.c_str());
    std::string out = cores.suffice() ? "" : "crowded";
    for (Index rank = 0; rank < ranks; ++rank) {
      const cpu_set_t home = cores.home_of(rank);
      for (std::size_t i = 0; i < 128; ++i) {
        if (!CPU_ISSET(i, &home)) continue;
        if (i == 0 || !CPU_ISSET(i - 1, &home)) out += std::to_string(i) + "-";
        if (!CPU_ISSET(i + 1, &home)) out += std::to_string(i) + " ";
      }
      if (CPU_COUNT(&home) > 0) out.back() = ';';
    }
    return out.empty() ? "anywhere" : out;
  }

 private:
  std::filesystem::path root_ =
      std::filesystem::temp_directory_path() / ("typeshard-cores-" + std::to_string(getpid()));
};

TEST_CASE("ranks get whole sockets, if that loads the allowed ones alike") {
  // The last node has memory only.
  const MadeUpMachine machine({{"0-31", 0}, {"32-63", 1}, {"", 0}});
  CHECK(machine.homes(2, 32) == "0-31;32-63;");
  CHECK(machine.homes(2, 2) == "0-31;32-63;");
  CHECK(machine.homes(4, 16) == "0-31;0-31;32-63;32-63;");
  CHECK(machine.homes(64, 1).starts_with("0-31;0-31;"));
  CHECK(machine.homes(2, 1) == "anywhere");
  CHECK(machine.homes(1, 8) == "anywhere");
  CHECK(machine.homes(3, 8) == "anywhere");
  CHECK(machine.homes(2, 33) == "crowded");

  CHECK(machine.homes(2, 8, 2, 63) == "2-31;32-63;");
  CHECK(machine.homes(2, 31, 2, 63) == "anywhere");
  CHECK(machine.homes(2, 2, 28, 63) == "anywhere");
  CHECK(machine.homes(2, 8, 0, 31) == "anywhere");
  CHECK(machine.homes(2, 8, 28, 35) == "crowded");
}

TEST_CASE("a rank's nodes lie in one socket, however they are numbered") {
  const MadeUpMachine machine({{"0-7,32-39", 0}, {"8-15,40-47", 1}, {"16-23,48-55", 0}, {"24-31,56-63", 1}});
  CHECK(machine.homes(2, 32) == "0-7 16-23 32-39 48-55;8-15 24-31 40-47 56-63;");
  CHECK(machine.homes(4, 4, 0, 31) == "0-7;16-23;8-15;24-31;");
  CHECK(machine.homes(6, 2, 0, 31) == "0-7 16-23;0-7 16-23;0-7 16-23;8-15 24-31;8-15 24-31;8-15 24-31;");
}

TEST_CASE("a cgroup's quota counts as the number of cores") {
  const MadeUpMachine machine({{"0-31", 0}, {"32-63", 1}});
  machine.write("proc/self/cgroup", "0::/jobs/ours");
  machine.write("sys/fs/cgroup/jobs/ours/cpu.max", "max 100000");
  CHECK(machine.homes(2, 32) == "0-31;32-63;");
  machine.write("sys/fs/cgroup/jobs/cpu.max", "800000 100000");
  CHECK(machine.homes(2, 4) == "0-31;32-63;");
  CHECK(machine.homes(2, 5) == "crowded");
  machine.write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000");
  machine.write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1");
  CHECK(machine.homes(2, 4) == "0-31;32-63;");
  machine.write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "400000");
  CHECK(machine.homes(2, 4) == "crowded");
}

}  // namespace
