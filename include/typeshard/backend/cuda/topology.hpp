// Describes where the ranks' GPUs are, and chooses how they exchange data.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "typeshard/backend/cuda/api.hpp"
#include "typeshard/core/hash.hpp"

namespace typeshard::detail::gpu {

enum class Link : std::uint8_t { nccl, device_copies, host_memory };

// The same on every rank, so that all choose, or fail, alike.
struct Topology {
  struct Gpu {
    // A hash of the machine and bus id, since processes may number GPUs differently.
    Digest identity;
    // `identity` mixed with NCCL_HOSTID, which makes NCCL treat one GPU as several.
    Digest nccl_identity;
    int device;
  };

  // By rank.
  std::vector<Gpu> gpus;
  bool is_one_process = false;
  bool has_nccl = false;
  bool adopts_communicators = false;

  // On a single GPU no faster path is lost, so only a job on several GPUs needs `host_staging`.
  TYPESHARD_COLD Link choose_link(bool host_staging, const CallSite& site) const {
    if (adopts_communicators && !has_nccl) fail(site, {"a communicator was lent, but this build has no NCCL"});
    const std::string obstacle = why_no_nccl();
    if (gpus.size() > 1 && (obstacle.empty() || adopts_communicators)) return Link::nccl;
    if (const std::string cause = host_staging ? "" : cause_of_staging(); !cause.empty()) {
      fail(site, {"data between GPUs would go through host memory, which is slow: ", cause, ", and ", obstacle,
                  "; or use one GPU for all (CUDA_VISIBLE_DEVICES=0), or allow it with CudaOptions::host_staging"});
    }
    return is_one_process ? Link::device_copies : Link::host_memory;
  }

 private:
  // Why NCCL cannot be used, and the remedy. Empty if it can be used.
  std::string why_no_nccl() const {
    if (!has_nccl) {
      return "this build has no NCCL (<nccl.h> was not found, or TYPESHARD_NO_NCCL is defined). Build with NCCL";
    }
    std::map<Digest, Index> ranks;
    for (std::size_t rank = 0; rank < gpus.size(); ++rank) {
      const auto [first, is_new] = ranks.try_emplace(gpus[rank].nccl_identity, static_cast<Index>(rank));
      if (is_new) continue;
      return join({"rank ", first->second, " and rank ", static_cast<Index>(rank),
                   " share a GPU, which NCCL refuses. Start no more ranks on a machine than it has GPUs"});
    }
    return "";
  }

  // Empty if data can stay on the GPUs without NCCL, or there is only one.
  std::string cause_of_staging() const {
    std::set<Digest> distinct;
    std::set<int> devices;
    for (const Gpu& gpu : gpus) {
      distinct.insert(gpu.identity);
      devices.insert(gpu.device);
    }
    if (distinct.size() == 1) return "";
    if (!is_one_process) return join({"the processes are on ", static_cast<Index>(distinct.size()), " GPUs"});
    for (const int device : devices) {
      for (const int peer : devices) {
        if (peer != device && !has_peer_access(device, peer)) {
          return join({"GPU ", device, " has no peer access to GPU ", peer});
        }
      }
    }
    return "";
  }
};

}  // namespace typeshard::detail::gpu
