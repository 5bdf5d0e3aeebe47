// Gives each rank of a launch its GPU, and chooses how the GPUs will exchange data.
#pragma once

#include <unistd.h>

#include <cstdlib>
#include <memory>
#include <set>
#include <utility>
#include <vector>

#include "typeshard/cuda/transport.hpp"
#include "typeshard/runtime/launch.hpp"

#if !defined(TYPESHARD_NO_NCCL) && !__has_include(<nccl.h>)
#define TYPESHARD_NO_NCCL 1
#endif
#ifndef TYPESHARD_NO_NCCL
#include "typeshard/cuda/nccl.hpp"
#endif

namespace typeshard::detail {
namespace gpu {

class Setup {
 public:
  TYPESHARD_COLD Setup(const Seat& seat, std::unique_ptr<Transport> host)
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
    const int device = choose_device(count);
    check(cudaSetDevice(device), "selecting a GPU");
    auto queue = std::make_unique<DeviceQueue>(device, lent_.stream, settings_.tf32);
    auto transport = std::make_unique<DeviceTransport>(*queue, std::move(channel_));
    transport->set_carrier(choose_carrier(transport->channel(), *queue));
    return Ref<Rank>(new Rank(seat_.index, seat_.options.check, std::move(queue), std::move(transport)));
  }

 private:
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
    // The default streams are those of whichever device is current.
    if (lent_.stream == nullptr || lent_.stream == cudaStreamLegacy || lent_.stream == cudaStreamPerThread)
      return device;
    check(cudaStreamGetDevice(lent_.stream, &device), "adopting a stream");
    if (lent_.device >= 0 && lent_.device != device) {
      fail(seat_.site, {"the stream lent to rank ", seat_.index, " is on GPU ", device, ", not on GPU ", lent_.device});
    }
    return device;
  }

  std::unique_ptr<Carrier> choose_carrier(Channel& channel, DeviceQueue& queue) {
    // Processes may number the same GPU differently.
    char bus[32] = {};
    check(cudaDeviceGetPCIBusId(bus, sizeof bus, queue.device()), "identifying a GPU");
    // Processes with different values of this are on different hosts to NCCL, which then lets them share a GPU.
    const char* host = std::getenv("NCCL_HOSTID");  // NOLINT(concurrency-mt-unsafe)
    const Channel::Word own[] = {
        mix_text(mix_text(machine(), host != nullptr ? host : ""), bus), to_size(queue.device()),
        lent_communicators() * 4 + (settings_.tf32 ? 2 : 0) + (settings_.nccl_rounding ? 1 : 0)};
    const std::vector<Channel::Word> all = channel.all_gather(everyone_, own, {0, seat_.site});
    std::set<Channel::Word> gpus;
    std::vector<int> devices;
    for (std::size_t i = 0; i < all.size(); i += 3) {
      gpus.insert(all[i]);
      devices.push_back(static_cast<int>(all[i + 1]));
      if (all[i + 2] == own[2]) continue;
      fail(seat_.site, {"ranks must have the same CudaOptions and lend the same kinds of communicator: rank ",
                        seat_.index, " and rank ", static_cast<Index>(i / 3), " differ"});
    }
    if (seat_.neighbours != nullptr) {
      for (const int peer : std::set(devices.begin(), devices.end())) queue.open_to(peer);
    }
#ifdef TYPESHARD_NO_NCCL
    if (lent_communicators() != 0) fail(seat_.site, {"a communicator was lent, but this build has no NCCL"});
#else
    if (devices.size() > 1 && (gpus.size() == devices.size() || lent_communicators() != 0)) {
      auto nccl =
          std::make_unique<NcclCarrier>(channel, queue.recordings(), seat_.index, checked_timeout(seat_.options),
                                        settings_.nccl_rounding, seat_.neighbours != nullptr);
      nccl->communicators().connect(seat_.grid.layout, lent_, queue.device(), seat_.site);
      return nccl;
    }
#endif
    if (seat_.neighbours == nullptr) return std::make_unique<HostCarrier>(channel, queue);
    return std::make_unique<CopyCarrier>(channel, *seat_.neighbours, std::move(devices), seat_.index);
  }

  const Seat& seat_;
  CudaOptions settings_;
  CudaResources lent_;
  Group everyone_;
  std::unique_ptr<Channel> channel_;
};

}  // namespace gpu

template <>
inline Ref<Rank> make_rank<Cuda>(const Seat& seat, std::unique_ptr<Transport> host) {
  return gpu::Setup(seat, std::move(host)).make();
}

}  // namespace typeshard::detail
