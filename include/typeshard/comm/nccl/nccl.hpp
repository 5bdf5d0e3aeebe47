// Deliveries through NCCL: a named collective where the runs are equal, and grouped sends and receives elsewhere.
#pragma once

#include <nccl.h>

#include <cstddef>
#include <map>
#include <unordered_set>
#include <utility>

#include "typeshard/comm/nccl/backends.hpp"
#include "typeshard/comm/nccl/communicators.hpp"

namespace typeshard::detail::gpu {

// A collective is launched at once, and the hosts compare it afterwards in the background; if they disagree, the
// watchdog aborts it. They meet beforehand only where that is not enough: where NCCL may have to connect, for which
// the call waits for the peers, and on an adopted communicator, which is not ours to abort.
class NcclBackend final : public CommBackend {
 public:
  NcclBackend(Channel& channel, DeviceQueue& queue, int rank, double timeout, bool may_round, bool shares_process)
      : CommBackend(channel),
        queue_(queue),
        communicators_(channel, queue.recordings(), rank, queue.device(), timeout),
        may_round_(may_round),
        shares_process_(shares_process) {
    if (shares_process) peer_launch_barrier = [&channel] { channel.await_comparisons(); };
  }
  NcclBackend(const NcclBackend&) = delete;
  NcclBackend& operator=(const NcclBackend&) = delete;
  ~NcclBackend() override {
    if (shares_process_) peer_launch_barrier = nullptr;
  }

  Communicators& communicators() { return communicators_; }

  void deliver(const DeviceTransfer& s) override {
    communicators_.throw_if_failed();
    Comparison comparison = s.comparison();
    const bool is_new = is_first_use(s);
    const bool meets_first = is_new || communicators_.is_adopted(*s.group);
    if (meets_first) meet_before_launch(comparison);
    ncclComm_t comm = communicators_.of(*s.group, occasion_of(s.call));
    communicators_.launch(is_capturing() ? nullptr : s.stream, [&] {
      const bool connects_all = is_new && s.call.transfer->is_ragged();
      communicators_.complete(enqueue(s, comm, connects_all), comm, "starting a collective");
    });
    if (!is_capturing()) compare_after_launch(std::move(comparison), meets_first);
  }

  void compare(const DeviceTransfer& s) override {
    is_first_use(s) ? CommBackend::compare(s) : channel_.start_comparison(s.comparison());
  }

  void replay(const Recording& recording) override {
    // A failure has released the graphs.
    communicators_.throw_if_failed();
    for (const Comparison& step : recording.comparisons()) {
      if (communicators_.is_adopted(*step.group)) meet_before_launch(step);
    }
    communicators_.launch(queue_.stream(), [&] { recording.launch(); });
    for (const Comparison& step : recording.comparisons()) {
      compare_after_launch(step, communicators_.is_adopted(*step.group));
    }
  }

  Reducer reducer(const Transfer& transfer) const override { return reducer_with_nccl(transfer, may_round_); }

  bool is_capturable() const override { return true; }
  void watch(double waited) override { communicators_.watch(waited); }
  void finish() override { communicators_.finish(); }

 private:
  // Sizes known only at run time must not make the sets grow without bound.
  static constexpr std::size_t max_used = 4096;

  bool is_capturing() const { return queue_.recording() != nullptr; }

  // NCCL connects an algorithm, which it chooses by the size, or a peer when it first needs it; in a capture it may
  // also register buffers. The answer depends only on the group's own history, so members that agree give the same.
  bool is_first_use(const DeviceTransfer& s) {
    if (is_capturing()) return true;
    const Transfer& transfer = *s.call.transfer;
    // The first ragged exchange connects all the peers, since later ones may need any.
    const Digest route = transfer.is_ragged() ? 0 : mix_index(transfer.signature, static_cast<Index>(transfer.kind));
    const Digest key = mix_index(mix_index(route, static_cast<Index>(s.delivery.kind)), s.delivery.is_second ? 1 : 0);
    std::unordered_set<Digest>& used = used_[s.group->digest];
    if (used.size() == max_used) used.clear();
    return used.insert(key).second;
  }

  void meet_before_launch(const Comparison& comparison) {
    CallTag occasion = comparison.occasion();
    occasion.signature = mix_text(occasion.signature, is_capturing() ? "capture" : "launch");
    channel_.meet(*comparison.group, occasion);
  }

  // Coming after the launch, it also tells threads that their peers have launched: see `peer_launch_barrier`.
  void compare_after_launch(Comparison comparison, bool has_met) {
    if (!has_met) {
      channel_.start_comparison(std::move(comparison));
    } else if (shares_process_) {
      channel_.meet(*comparison.group, comparison.occasion());
    }
  }

  static ncclResult_t enqueue(const DeviceTransfer& s, ncclComm_t comm, bool connects_all) {
    constexpr ncclDataType_t types[] = {ncclFloat32, ncclFloat64, ncclBfloat16, ncclFloat16,
                                        ncclInt32,   ncclInt64,   ncclUint32,   ncclUint64};
    constexpr ncclRedOp_t operations[] = {ncclSum, ncclMax, ncclMin};
    const Layout& layout = s.call.transfer->from;
    const DType dtype = s.delivery.is_widened ? DType::f32 : layout.dtype;
    // MXFP8 blocks travel as bytes, for which a layout has no type.
    const ncclDataType_t type = s.size() == 1 ? ncclUint8 : types[static_cast<int>(dtype)];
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
        return send_and_receive(s, type, comm, connects_all);
    }
  }

  // Both ends skip an empty run, unless it is sent to connect them.
  static ncclResult_t send_and_receive(const DeviceTransfer& s, ncclDataType_t type, ncclComm_t comm,
                                       bool connects_all) {
    ncclResult_t result = ncclGroupStart();
    const auto is_well = [&] { return result == ncclSuccess || result == ncclInProgress; };
    if (!is_well()) return result;
    for (std::size_t i = 0; i < s.group->ranks.size(); ++i) {
      const std::size_t sent = to_size(s.delivery.sent[i].extent);
      const std::size_t received = to_size(s.delivery.received[i].extent);
      const int peer = static_cast<int>(i);
      const bool connects = connects_all && peer != s.group->self;
      if ((sent > 0 || connects) && is_well()) result = ncclSend(s.sent(i), sent, type, peer, comm, s.stream);
      if ((received > 0 || connects) && is_well())
        result = ncclRecv(s.received(i), received, type, peer, comm, s.stream);
    }
    const ncclResult_t ended = ncclGroupEnd();
    return is_well() ? ended : result;
  }

  DeviceQueue& queue_;
  Communicators communicators_;
  bool may_round_;
  bool shares_process_;
  // By group.
  std::map<Digest, std::unordered_set<Digest>> used_;
};

}  // namespace typeshard::detail::gpu
