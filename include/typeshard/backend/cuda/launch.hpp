// Gives each rank of a launch its GPU, and chooses how the GPUs will exchange data.
#pragma once

#include <unistd.h>

#include <cstdlib>
#include <memory>
#include <set>
#include <utility>
#include <vector>

#include "typeshard/backend/cuda/blas.hpp"
#include "typeshard/backend/cuda/topology.hpp"
#include "typeshard/comm/nccl/transport.hpp"
#include "typeshard/runtime/launch.hpp"

#if !defined(TYPESHARD_NO_NCCL) && !__has_include(<nccl.h>)
#define TYPESHARD_NO_NCCL 1
#endif
#ifndef TYPESHARD_NO_NCCL
#include "typeshard/comm/nccl/nccl.hpp"
#endif

namespace typeshard::detail {
namespace gpu {

class Setup {
 public:
  TYPESHARD_COLD Setup(const RankInfo& seat, std::unique_ptr<Transport> host)
      : seat_(seat),
        settings_(seat.options.cuda != nullptr ? *seat.options.cuda : CudaOptions{}),
        everyone_(group_along(seat.grid.layout, ~Mask{0}, seat.index)),
        channel_(std::make_unique<Channel>(std::move(host))) {}

  TYPESHARD_COLD Ref<Rank> make() {
    const int count = count_devices(seat_.site);
    if (settings_.adopt) lent_ = settings_.adopt(seat_.index);
    if (!lent_.axes.empty() && lent_.axes.size() != to_size(seat_.grid.layout.axes)) {
      fail(seat_.site, {"CudaResources::axes has a communicator for each axis, or none: the mesh has ",
                        seat_.grid.layout.axes, ", given ", static_cast<Index>(lent_.axes.size())});
    }
    if (lent_.stream == cudaStreamPerThread) {
      fail(seat_.site, {"cudaStreamPerThread cannot be lent: it is another stream on each thread, and NCCL may launch, "
                        "and tensors may be freed, on others; lend a stream from cudaStreamCreate"});
    }
    const int device = choose_device(count);
    check(cudaSetDevice(device), "selecting a GPU");
    auto queue = std::make_unique<DeviceQueue>(device, lent_.stream, settings_.tf32);
    queue->blas() = std::make_shared<Blas>(*queue);
    auto transport = std::make_unique<DeviceTransport>(*queue, std::move(channel_), seat_.neighbours == nullptr);
    transport->set_carrier(choose_carrier(transport->channel(), *queue));
    Ref<Rank> rank(new Rank(seat_.index, seat_.options.check, std::move(queue), std::move(transport)));
    auto* pool = static_cast<Pool*>(allocator_of(*rank));
    SharedGpu::of(device).add(*pool);
    transport_of(*rank).set_allocator_test([owner = rank.get(), pool] { return allocator_of(*owner) != pool; });
    return rank;
  }

 private:
  static Allocator* allocator_of(Rank& rank) {
    Allocator* allocator = rank.exchange_allocator(nullptr);
    rank.exchange_allocator(allocator);
    return allocator;
  }

  static Digest machine() {
    char name[256] = {};
    gethostname(name, sizeof name - 1);
    return mix_text(0, name);
  }

  // Which communicators are lent, as bits.
  Digest lent_communicators() const {
    Digest bits = lent_.world != nullptr ? 1 : 0;
    for (std::size_t a = 0; a < lent_.axes.size(); ++a) bits |= Digest{lent_.axes[a] != nullptr ? 2U : 0U} << a;
    return bits;
  }

  int choose_device(int count) {
    const Channel::Word own[] = {machine()};
    const std::vector<Channel::Word> machines = channel_->all_gather(everyone_, own, {0, seat_.site});
    int before = 0;
    for (int rank = 0; rank < seat_.index; ++rank) before += machines[to_size(rank)] == own[0] ? 1 : 0;
    if (lent_.device < -1 || lent_.device >= count) {
      fail(seat_.site, {"there is no GPU ", lent_.device, " for rank ", seat_.index, ": the driver finds ", count});
    }
    int device = lent_.device >= 0 ? lent_.device : before % count;
    // The default stream is that of whichever device is current.
    if (lent_.stream == nullptr || lent_.stream == cudaStreamLegacy) return device;
    check(cudaStreamGetDevice(lent_.stream, &device), "adopting a stream");
    if (lent_.device >= 0 && lent_.device != device) {
      fail(seat_.site, {"the stream lent to rank ", seat_.index, " is on GPU ", device, ", not on GPU ", lent_.device});
    }
    return device;
  }

  Topology gather_topology(Channel& channel, int device) const {
    char bus[32] = {};
    check(cudaDeviceGetPCIBusId(bus, sizeof bus, device), "identifying a GPU");
    const char* host = std::getenv("NCCL_HOSTID");  // NOLINT(concurrency-mt-unsafe)
    const Digest identity = mix_text(machine(), bus);
    Topology topology{{}, seat_.neighbours != nullptr, false, lent_communicators() != 0};
#ifndef TYPESHARD_NO_NCCL
    topology.has_nccl = true;
#endif
    Digest options = lent_communicators();
    for (const bool flag : {settings_.tf32, settings_.nccl_rounding, settings_.host_staging, topology.has_nccl}) {
      options = options * 2 + (flag ? 1 : 0);
    }
    const Channel::Word own[] = {identity, mix_text(identity, host != nullptr ? host : ""), to_size(device), options};
    const std::vector<Channel::Word> all = channel.all_gather(everyone_, own, {0, seat_.site});
    for (std::size_t i = 0; i < all.size(); i += 4) {
      topology.gpus.push_back({all[i], all[i + 1], static_cast<int>(all[i + 2])});
      if (all[i + 3] == options) continue;
      fail(seat_.site, {"ranks must have the same CudaOptions, lend the same kinds of communicator, ",
                        "and all be built with NCCL or all without: rank ", seat_.index, " and rank ",
                        static_cast<Index>(i / 4), " differ"});
    }
    return topology;
  }

  std::unique_ptr<CommBackend> choose_carrier(Channel& channel, DeviceQueue& queue) {
    const Topology topology = gather_topology(channel, queue.device());
    const Link link = topology.choose_link(settings_.host_staging, seat_.site);
    std::vector<int> devices;
    devices.reserve(topology.gpus.size());
    for (const Topology::Gpu& gpu : topology.gpus) devices.push_back(gpu.device);
    if (topology.is_one_process) {
      for (const int peer : std::set(devices.begin(), devices.end())) queue.open_to(peer);
    }
#ifndef TYPESHARD_NO_NCCL
    if (link == Link::nccl) {
      auto nccl = std::make_unique<NcclBackend>(channel, queue, seat_.index, checked_timeout(seat_.options),
                                                settings_.nccl_rounding, topology.is_one_process);
      nccl->communicators().connect(seat_.grid.layout, lent_, queue.device(), seat_.site);
      return nccl;
    }
#endif
    if (link == Link::host_memory) return std::make_unique<HostBackend>(channel, queue);
    return std::make_unique<CopyBackend>(channel, *seat_.neighbours, std::move(devices), seat_.index);
  }

  const RankInfo& seat_;
  CudaOptions settings_;
  CudaResources lent_;
  Group everyone_;
  std::unique_ptr<Channel> channel_;
};

}  // namespace gpu

template <>
inline Ref<Rank> make_rank<Cuda>(const RankInfo& seat, std::unique_ptr<Transport> host) {
  return gpu::Setup(seat, std::move(host)).make();
}

}  // namespace typeshard::detail
