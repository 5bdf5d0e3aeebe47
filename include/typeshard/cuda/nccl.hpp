// Deliveries through NCCL: a named collective where the runs are equal, and grouped sends and receives elsewhere.
#pragma once

#include <nccl.h>

#include <cstddef>

#include "typeshard/cuda/carriers.hpp"
#include "typeshard/cuda/communicators.hpp"

namespace typeshard::detail::gpu {

class NcclCarrier final : public Carrier {
 public:
  NcclCarrier(Channel& channel, Recordings& recordings, int rank, double timeout, bool may_round, bool shares_process)
      : channel_(channel),
        communicators_(channel, recordings, rank, timeout),
        may_round_(may_round),
        shares_process_(shares_process) {}

  Communicators& communicators() { return communicators_; }

  void deliver(const Shipment& s) override {
    communicators_.watch(0);
    // Members that disagree would hang NCCL or corrupt its results. A recording meets them at each replay, too.
    channel_.meet(s.group, occasion_of(s.call));
    ncclComm_t comm = communicators_.of(s.group, occasion_of(s.call));
    communicators_.complete(enqueue(s, comm), comm, "starting a collective");
    if (meets_again()) channel_.meet(s.group, occasion_of(s.call));
  }

  bool reduces(DType type, Reduction reduction) const override { return nccl_reduces(type, reduction, may_round_); }

  // A thread that went on to a call such as cudaFree would wait for its kernel, and meanwhile keep the other threads
  // from launching theirs, without which it cannot end.
  bool meets_again() const override { return shares_process_; }

  bool is_capturable() const override { return true; }
  void watch(double waited) override { communicators_.watch(waited); }
  void finish() override { communicators_.finish(); }

 private:
  static ncclResult_t enqueue(const Shipment& s, ncclComm_t comm) {
    constexpr ncclDataType_t types[] = {ncclFloat32, ncclFloat64, ncclBfloat16, ncclFloat16,
                                        ncclInt32,   ncclInt64,   ncclUint32,   ncclUint64};
    constexpr ncclRedOp_t operations[] = {ncclSum, ncclMax, ncclMin};
    const Layout& layout = s.call.transfer->from;
    // MXFP8 blocks travel as bytes, for which a layout has no type.
    const ncclDataType_t type = s.size() == 1 ? ncclUint8 : types[static_cast<int>(layout.dtype)];
    const ncclRedOp_t operation = operations[static_cast<int>(reduction_of(layout))];
    const std::size_t count = to_size(s.delivery.longest);
    switch (s.delivery.kind) {
      case Collective::all_gather:
        return ncclAllGather(s.sent(0), s.received(0), count, type, comm, s.stream);
      case Collective::reduce_scatter:
        return ncclReduceScatter(s.sent(0), s.received(0), count, type, operation, comm, s.stream);
      case Collective::all_reduce:
        return ncclAllReduce(s.sent(0), s.received(0), count, type, operation, comm, s.stream);
#if NCCL_VERSION_CODE >= 22800
      case Collective::all_to_all:
        return ncclAlltoAll(s.sent(0), s.received(0), count, type, comm, s.stream);
#endif
      default:
        return send_and_receive(s, type, comm);
    }
  }

  // Both ends skip an empty run.
  static ncclResult_t send_and_receive(const Shipment& s, ncclDataType_t type, ncclComm_t comm) {
    ncclResult_t result = ncclGroupStart();
    const auto is_well = [&] { return result == ncclSuccess || result == ncclInProgress; };
    if (!is_well()) return result;
    for (std::size_t i = 0; i < s.group.ranks.size(); ++i) {
      const std::size_t sent = to_size(s.delivery.sent[i].extent);
      const std::size_t received = to_size(s.delivery.received[i].extent);
      const int peer = static_cast<int>(i);
      if (sent > 0 && is_well()) result = ncclSend(s.sent(i), sent, type, peer, comm, s.stream);
      if (received > 0 && is_well()) result = ncclRecv(s.received(i), received, type, peer, comm, s.stream);
    }
    const ncclResult_t ended = ncclGroupEnd();
    return is_well() ? ended : result;
  }

  Channel& channel_;
  Communicators communicators_;
  bool may_round_;
  bool shares_process_;
};

}  // namespace typeshard::detail::gpu
