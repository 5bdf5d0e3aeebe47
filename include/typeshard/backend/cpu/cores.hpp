// The cores that a launch may use, and the NUMA nodes to which it confines each rank's threads.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <thread>

#ifdef __linux__
#include <sched.h>
#endif

#include "typeshard/core/error.hpp"
#include "typeshard/core/fixed_array.hpp"

namespace typeshard::detail::cpu {

#ifdef __linux__

// A small file in /sys or /proc. One that cannot be read is empty.
struct SystemFile {
  TYPESHARD_COLD explicit SystemFile(std::initializer_list<Word> path) {
    if (std::FILE* file = std::fopen(join(path).c_str(), "re")) {
      text[std::fread(text, 1, sizeof text - 1, file)] = '\0';
      std::fclose(file);
    }
  }

  Index number() const { return std::strtol(text, nullptr, 10); }

  // From the form "0-7,16-23".
  TYPESHARD_COLD cpu_set_t list() {
    cpu_set_t set{};
    for (char* at = text; *at >= '0' && *at <= '9'; at += *at == ',' ? 1 : 0) {
      const std::size_t first = std::strtoul(at, &at, 10);
      const std::size_t last = *at == '-' ? std::strtoul(at + 1, &at, 10) : first;
      for (std::size_t i = first; i <= last && i < CPU_SETSIZE; ++i) CPU_SET(i, &set);
    }
    return set;
  }

  char text[4096] = {};
};

// Binds ranks to whole NUMA nodes, never single cores, and only where that loads every allowed node equally. So
// programs that share a machine cannot pile up anywhere, and the scheduler still balances within a node.
class Cores {
 public:
  Cores(Index ranks, Index threads) : Cores(ranks, threads, allowed(), "") {}

  // /sys and /proc lie under `root`.
  TYPESHARD_COLD Cores(Index ranks, Index threads, const cpu_set_t& mask, const char* root) : ranks_(ranks) {
    const Index count = CPU_COUNT(&mask);
    suffice_ = ranks * threads <= min(count > 0 ? count : Index{std::thread::hardware_concurrency()}, quota(root));
    if (!suffice_ || ranks == 1) return;
    find_nodes(mask, root);
    const auto nodes = static_cast<Index>(nodes_.size());
    Index domains = max(nodes, 1);
    while (nodes % domains != 0 || ranks % domains != 0) --domains;
    if (domains == 1) return;
    Index fewest = count;
    Index most = 0;
    for (Index domain = 0; domain < domains; ++domain) {
      const cpu_set_t cores = cores_of(domain, domains);
      fewest = min(fewest, CPU_COUNT(&cores));
      most = max(most, CPU_COUNT(&cores));
    }
    // A few single-threaded ranks are better left unbound, so that they can share a cache.
    if (threads == 1 && ranks <= fewest) return;
    if (ranks / domains * threads <= fewest && 4 * fewest >= 3 * most) domains_ = domains;
  }

  // Whether every thread can have a core.
  bool suffice() const { return suffice_; }

  // Adjacent ranks share a NUMA domain. The mask is empty if ranks are not bound.
  cpu_set_t home_of(Index rank) const {
    return domains_ > 0 ? cores_of(rank * domains_ / ranks_, domains_) : cpu_set_t{};
  }

  // Threads that the caller starts later inherit the affinity, so the pages that they touch first are local.
  TYPESHARD_COLD void bind_rank(Index rank) const {
    const cpu_set_t domain = home_of(rank);
    if (domains_ > 0) sched_setaffinity(0, sizeof domain, &domain);
  }

 private:
  struct Node {
    cpu_set_t cores;
    Index socket;
  };

  // Reflects a cgroup's cpuset too. Empty on a machine with more cores than cpu_set_t holds.
  static cpu_set_t allowed() {
    cpu_set_t mask{};
    sched_getaffinity(0, sizeof mask, &mask);
    return mask;
  }

  // The CPU quota, in cores, of the process's cgroups, v1 or v2.
  TYPESHARD_COLD static Index quota(const char* root) {
    Index cores = max_ranks;
    const auto limit = [&](Index time, Index period) {
      if (time > 0 && period > 0) cores = min(cores, ceil_div(time, period));
    };
    limit(SystemFile({root, "/sys/fs/cgroup/cpu/cpu.cfs_quota_us"}).number(),
          SystemFile({root, "/sys/fs/cgroup/cpu/cpu.cfs_period_us"}).number());
    SystemFile groups({root, "/proc/self/cgroup"});
    char* path = __builtin_strstr(groups.text, "0::/");
    if (path == nullptr) return cores;
    path += 3;
    for (char* end = path + __builtin_strcspn(path, "\n"); end != nullptr; end = __builtin_strrchr(path, '/')) {
      *end = '\0';
      const SystemFile file({root, "/sys/fs/cgroup", path, "/cpu.max"});
      limit(file.number(), std::strtol(file.text + __builtin_strcspn(file.text, " "), nullptr, 10));
    }
    return cores;
  }

  // Lists the NUMA nodes that have an allowed core, sorted by socket.
  TYPESHARD_COLD void find_nodes(const cpu_set_t& mask, const char* root) {
    const cpu_set_t online = SystemFile({root, "/sys/devices/system/node/online"}).list();
    for (int n = 0; n < CPU_SETSIZE; ++n) {
      if (!CPU_ISSET(to_size(n), &online)) continue;
      SystemFile file({root, "/sys/devices/system/node/node", n, "/cpulist"});
      Node node{file.list(), 0};
      CPU_AND(&node.cores, &node.cores, &mask);
      if (CPU_COUNT(&node.cores) == 0) continue;
      node.socket =
          SystemFile({root, "/sys/devices/system/cpu/cpu", file.number(), "/topology/physical_package_id"}).number();
      std::size_t place = nodes_.size();
      nodes_.grow_to(place + 1);
      for (; place > 0 && nodes_[place - 1].socket > node.socket; --place) nodes_[place] = nodes_[place - 1];
      nodes_[place] = node;
    }
  }

  TYPESHARD_COLD cpu_set_t cores_of(Index domain, Index domains) const {
    const Index each = static_cast<Index>(nodes_.size()) / domains;
    cpu_set_t cores{};
    for (Index n = domain * each; n < (domain + 1) * each; ++n) CPU_OR(&cores, &cores, &nodes_[to_size(n)].cores);
    return cores;
  }

  Index ranks_;
  bool suffice_ = false;
  FixedArray<Node> nodes_;
  Index domains_ = 0;
};

#else

class Cores {
 public:
  Cores(Index ranks, Index threads) : suffice_(ranks * threads <= Index{std::thread::hardware_concurrency()}) {}

  bool suffice() const { return suffice_; }
  void bind_rank(Index /*rank*/) const {}

 private:
  bool suffice_;
};

#endif

}  // namespace typeshard::detail::cpu
