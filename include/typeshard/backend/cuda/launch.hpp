// Gives each rank of a launch its GPU, and chooses how the GPUs will exchange data.
#pragma once

#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "typeshard/backend/cuda/api.hpp"
#include "typeshard/backend/cuda/blas.hpp"
#include "typeshard/comm/nccl/transport.hpp"
#include "typeshard/core/hash.hpp"
#include "typeshard/runtime/launch.hpp"

#if !defined(TYPESHARD_NO_NCCL) && !__has_include(<nccl.h>)
#define TYPESHARD_NO_NCCL 1
#endif
#ifndef TYPESHARD_NO_NCCL
#include "typeshard/comm/nccl/nccl.hpp"
#endif

namespace typeshard::detail {
namespace gpu {

enum class Link : std::uint8_t { nccl, device_copies, host_memory };

// Where the ranks' GPUs are. The same on every rank, so that all choose, or fail, alike.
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

class Setup {
 public:
  TYPESHARD_COLD Setup(const RankInfo& info, std::unique_ptr<Transport> host)
      : info_(info),
        settings_(info.options.cuda != nullptr ? *info.options.cuda : CudaOptions{}),
        everyone_(group_along(info.grid.layout, ~Mask{0}, info.index)),
        channel_(std::make_unique<HostChannel>(std::move(host))) {}

  TYPESHARD_COLD Ref<Rank> make() {
    const int count = count_devices(info_.site);
    if (settings_.adopt) adopted_ = settings_.adopt(info_.index);
    if (!adopted_.axes.empty() && adopted_.axes.size() != to_size(info_.grid.layout.axes)) {
      fail(info_.site, {"CudaResources::axes has a communicator for each axis, or none: the mesh has ",
                        info_.grid.layout.axes, ", given ", static_cast<Index>(adopted_.axes.size())});
    }
    if (adopted_.stream == cudaStreamPerThread) {
      fail(info_.site, {"cudaStreamPerThread cannot be lent: it is another stream on each thread, and NCCL may launch, "
                        "and tensors may be freed, on others; lend a stream from cudaStreamCreate"});
    }
    const int device = choose_device(count);
    check(cudaSetDevice(device), "selecting a GPU");
    auto queue = std::make_unique<DeviceQueue>(device, adopted_.stream, settings_.tf32);
    queue->blas() = std::make_shared<Blas>(*queue);
    auto transport = std::make_unique<DeviceTransport>(*queue, std::move(channel_), info_.process_mutex == nullptr);
    transport->set_backend(choose_backend(transport->channel(), *queue));
    Ref<Rank> rank(new Rank(info_.index, info_.options.check, std::move(queue), std::move(transport)));
    auto* pool = static_cast<Pool*>(rank->allocator());
    SharedGpu::of(device).add(*pool);
    transport_of(*rank).set_allocator_test([owner = rank.get(), pool] { return owner->allocator() != pool; });
    return rank;
  }

 private:
  static Digest machine() {
    char name[256] = {};
    gethostname(name, sizeof name - 1);
    return mix_text(0, name);
  }

  // A bit for each communicator that the program supplies.
  Digest adopted_communicators() const {
    Digest bits = adopted_.world != nullptr ? 1 : 0;
    for (std::size_t a = 0; a < adopted_.axes.size(); ++a) bits |= Digest{adopted_.axes[a] != nullptr ? 2U : 0U} << a;
    return bits;
  }

  int choose_device(int count) {
    const HostChannel::Word own[] = {machine()};
    const std::vector<HostChannel::Word> machines = channel_->all_gather(everyone_, own, {0, info_.site});
    int before = 0;
    for (int rank = 0; rank < info_.index; ++rank) before += machines[to_size(rank)] == own[0] ? 1 : 0;
    if (adopted_.device < -1 || adopted_.device >= count) {
      fail(info_.site, {"there is no GPU ", adopted_.device, " for rank ", info_.index, ": the driver finds ", count});
    }
    int device = adopted_.device >= 0 ? adopted_.device : before % count;
    // The default stream is that of whichever device is current.
    if (adopted_.stream == nullptr || adopted_.stream == cudaStreamLegacy) return device;
    check(cudaStreamGetDevice(adopted_.stream, &device), "adopting a stream");
    if (adopted_.device >= 0 && adopted_.device != device) {
      fail(info_.site,
           {"the stream lent to rank ", info_.index, " is on GPU ", device, ", not on GPU ", adopted_.device});
    }
    return device;
  }

  Topology gather_topology(HostChannel& channel, int device) const {
    char bus[32] = {};
    check(cudaDeviceGetPCIBusId(bus, sizeof bus, device), "identifying a GPU");
    const char* host = std::getenv("NCCL_HOSTID");  // NOLINT(concurrency-mt-unsafe)
    const Digest identity = mix_text(machine(), bus);
    const Digest nccl_identity = mix_text(identity, host != nullptr ? host : "");
    Topology topology{{}, info_.process_mutex != nullptr, false, adopted_communicators() != 0};
#ifndef TYPESHARD_NO_NCCL
    topology.has_nccl = true;
#endif
    Digest options = adopted_communicators();
    for (const bool flag : {settings_.tf32, settings_.nccl_rounding, settings_.host_staging, topology.has_nccl}) {
      options = options * 2 + (flag ? 1 : 0);
    }
    const HostChannel::Word own[] = {identity, nccl_identity, to_size(device), options};
    const std::vector<HostChannel::Word> all = channel.all_gather(everyone_, own, {0, info_.site});
    for (std::size_t i = 0; i < all.size(); i += 4) {
      topology.gpus.push_back({all[i], all[i + 1], static_cast<int>(all[i + 2])});
      if (all[i + 3] == options) continue;
      fail(info_.site, {"ranks must have the same CudaOptions, lend the same kinds of communicator, ",
                        "and all be built with NCCL or all without: rank ", info_.index, " and rank ",
                        static_cast<Index>(i / 4), " differ"});
    }
    return topology;
  }

  std::unique_ptr<CommBackend> choose_backend(HostChannel& channel, DeviceQueue& queue) {
    const Topology topology = gather_topology(channel, queue.device());
    const Link link = topology.choose_link(settings_.host_staging, info_.site);
    std::vector<int> devices;
    devices.reserve(topology.gpus.size());
    for (const Topology::Gpu& gpu : topology.gpus) devices.push_back(gpu.device);
    if (topology.is_one_process) {
      for (const int peer : std::set(devices.begin(), devices.end())) queue.enable_peer_access(peer);
    }
#ifndef TYPESHARD_NO_NCCL
    if (link == Link::nccl) {
      auto nccl = std::make_unique<NcclBackend>(channel, queue, info_.index, checked_timeout(info_.options),
                                                settings_.nccl_rounding, topology.is_one_process);
      nccl->communicators().connect(info_.grid.layout, adopted_, queue.device(), info_.site);
      return nccl;
    }
#endif
    if (link == Link::host_memory) return std::make_unique<HostBackend>(channel, queue);
    return std::make_unique<CopyBackend>(channel, *info_.process_mutex, std::move(devices), info_.index);
  }

  const RankInfo& info_;
  CudaOptions settings_;
  CudaResources adopted_;
  ProcessGroup everyone_;
  std::unique_ptr<HostChannel> channel_;
};

}  // namespace gpu

template <>
inline Ref<Rank> make_rank<Cuda>(const RankInfo& info, std::unique_ptr<Transport> host) {
  refuse_if_reproducible(info, "Cuda");
  return gpu::Setup(info, std::move(host)).make();
}

}  // namespace typeshard::detail
