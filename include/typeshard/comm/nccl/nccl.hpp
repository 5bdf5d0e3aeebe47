// The NCCL back end: a built-in collective where counts are equal, and grouped ncclSend and ncclRecv elsewhere.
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
// watchdog aborts it. The hosts compare first only where NCCL may have to connect, which blocks until the peers call,
// and on an adopted communicator, which we may not abort.
class NcclBackend final : public CommBackend {
 public:
  NcclBackend(HostChannel& channel, DeviceQueue& queue, int rank, double timeout, bool may_round, bool shares_process)
      : CommBackend(channel),
        queue_(queue),
        communicators_(channel, queue.graphs(), rank, queue.device(), timeout),
        may_round_(may_round),
        shares_process_(shares_process) {
    if (shares_process) peer_launch_barrier = [&channel] { channel.await_comparisons(); };
  }
  ~NcclBackend() override {
    if (shares_process_) peer_launch_barrier = nullptr;
  }

  Communicators& communicators() { return communicators_; }

  void execute(const DeviceTransfer& t) override {
    communicators_.throw_if_failed();
    Comparison comparison = t.comparison();
    const bool is_new = is_first_use(t);
    const bool compares_first = is_new || communicators_.is_adopted(*t.group);
    if (compares_first) compare_before_launch(comparison);
    ncclComm_t comm = communicators_.of(*t.group, tag_of(t.call));
    communicators_.launch(is_capturing() ? nullptr : t.stream, [&] {
      const bool connects_all = is_new && t.call.transfer->is_ragged();
      communicators_.complete(enqueue(t, comm, connects_all), comm, "starting a collective");
    });
    if (!is_capturing()) compare_after_launch(std::move(comparison), compares_first);
  }

  void compare(const DeviceTransfer& t) override {
    is_first_use(t) ? CommBackend::compare(t) : channel_.start_comparison(t.comparison());
  }

  void replay(const CapturedGraph& capture) override {
    // A failure has released the graphs.
    communicators_.throw_if_failed();
    for (const Comparison& step : capture.comparisons()) {
      if (communicators_.is_adopted(*step.group)) compare_before_launch(step);
    }
    communicators_.launch(queue_.stream(), [&] { capture.launch(); });
    for (const Comparison& step : capture.comparisons()) {
      compare_after_launch(step, communicators_.is_adopted(*step.group));
    }
  }

  Reducer reducer(const Transfer& transfer) const override { return reducer_with_nccl(transfer, may_round_); }

  bool is_capturable() const override { return true; }
  void check_health(double waited) override { communicators_.check_health(waited); }
  void finish() override { communicators_.finish(); }

 private:
  // Sizes known only at run time must not make the sets grow without bound.
  static constexpr std::size_t max_used = 4096;

  bool is_capturing() const { return queue_.capture() != nullptr; }

  // NCCL connects an algorithm, which it chooses by size, or a peer on first use; in a capture it may also register
  // buffers. The answer depends only on the group's own history, so members that agree get the same one.
  bool is_first_use(const DeviceTransfer& t) {
    if (is_capturing()) return true;
    const Transfer& transfer = *t.call.transfer;
    // The first ragged exchange connects all the peers, since later ones may need any.
    const Digest route = transfer.is_ragged() ? 0 : mix_index(transfer.signature, static_cast<Index>(transfer.kind));
    const Digest key = mix_index(mix_index(route, static_cast<Index>(t.op.kind)), t.op.is_second ? 1 : 0);
    std::unordered_set<Digest>& used = used_[t.group->digest];
    if (used.size() == max_used) used.clear();
    return used.insert(key).second;
  }

  void compare_before_launch(const Comparison& comparison) {
    CallTag tag = comparison.tag();
    tag.signature = mix_text(tag.signature, is_capturing() ? "capture" : "launch");
    channel_.barrier(*comparison.group, tag);
  }

  // The comparison also tells threads that their peers have launched: see `peer_launch_barrier`.
  void compare_after_launch(Comparison comparison, bool has_compared) {
    if (!has_compared) {
      channel_.start_comparison(std::move(comparison));
    } else if (shares_process_) {
      channel_.barrier(*comparison.group, comparison.tag());
    }
  }

  static ncclResult_t enqueue(const DeviceTransfer& t, ncclComm_t comm, bool connects_all) {
    constexpr ncclDataType_t types[] = {ncclFloat32, ncclFloat64, ncclBfloat16, ncclFloat16,
                                        ncclInt32,   ncclInt64,   ncclUint32,   ncclUint64};
    constexpr ncclRedOp_t operations[] = {ncclSum, ncclMax, ncclMin};
    const Layout& layout = t.call.transfer->from;
    const DType dtype = t.op.is_widened ? DType::f32 : layout.dtype;
    // What NCCL never reduces is sent as bytes.
    const bool as_bytes = !is_one_of(dtype, kinds::standard);
    const ncclDataType_t type = as_bytes ? ncclUint8 : types[static_cast<int>(dtype)];
    const Index each = as_bytes ? t.size() : 1;
    const ncclRedOp_t operation = operations[static_cast<int>(reduction_of(layout))];
    const std::size_t count = to_size(t.op.longest * each);
    switch (t.op.kind) {
      case Collective::all_gather:
        return ncclAllGather(t.sent(0), t.received(0), count, type, comm, t.stream);
      case Collective::reduce_scatter:
        return ncclReduceScatter(t.sent(0), t.received(0), count, type, operation, comm, t.stream);
      case Collective::all_reduce:
        return ncclAllReduce(t.sent(0), t.received(0), count, type, operation, comm, t.stream);
#if NCCL_VERSION_CODE >= 22800
      case Collective::all_to_all:
        return ncclAlltoAll(t.sent(0), t.received(0), count, type, comm, t.stream);
#endif
      default:
        return send_and_receive(t, type, each, comm, connects_all);
    }
  }

  // Both ends skip an empty run, unless it is sent to connect them.
  static ncclResult_t send_and_receive(const DeviceTransfer& t, ncclDataType_t type, Index each, ncclComm_t comm,
                                       bool connects_all) {
    ncclResult_t result = ncclGroupStart();
    if (!is_ok(result)) return result;
    for (std::size_t i = 0; i < t.group->ranks.size(); ++i) {
      const std::size_t sent = to_size(t.op.sent[i].extent * each);
      const std::size_t count = to_size(t.op.received[i].extent * each);
      const int peer = static_cast<int>(i);
      const bool connects = connects_all && peer != t.group->self;
      if ((sent > 0 || connects) && is_ok(result)) result = ncclSend(t.sent(i), sent, type, peer, comm, t.stream);
      if ((count > 0 || connects) && is_ok(result)) result = ncclRecv(t.received(i), count, type, peer, comm, t.stream);
    }
    const ncclResult_t ended = ncclGroupEnd();
    return is_ok(result) ? ended : result;
  }

  DeviceQueue& queue_;
  Communicators communicators_;
  bool may_round_;
  bool shares_process_;
  // The collectives that each group has run.
  std::map<Digest, std::unordered_set<Digest>> used_;
};

}  // namespace typeshard::detail::gpu
