// Carries out redistributions: provides the buffers of each stage, starts the transfers and waits for them.
#pragma once

#include <cstdint>
#include <utility>

#include "typeshard/runtime/op_scope.hpp"
#include "typeshard/runtime/schedule.hpp"

namespace typeshard::detail {

struct Request {
  const DeviceMesh& mesh;
  const Layout& layout;
  // Needed if the source is Partial.
  Combine combine = nullptr;
  // Distinguishes transfers of equal layouts that mean different things.
  Digest purpose = 0;
  // Allows `Call::defers_release`: the source is a user's tensor, and every write to it asks Storage::is_shared first.
  bool may_defer_release = false;
};

// An asynchronous redistribution. Owns its buffers; the destructor waits for completion.
class AsyncWork {
 public:
  AsyncWork() = default;
  AsyncWork(AsyncWork&&) noexcept = default;
  AsyncWork& operator=(AsyncWork&& other) noexcept {
    AsyncWork old(std::move(*this));
    source_ = std::move(other.source_);
    middle_ = std::move(other.middle_);
    workspace_ = std::move(other.workspace_);
    result_ = std::move(other.result_);
    schedule_ = std::move(other.schedule_);
    ticket_ = other.ticket_;
    return *this;
  }
  ~AsyncWork() {
    if (ticket_ != 0 && result_) abandon();
  }

  // `into`, if given, has the requested layout and receives the result.
  [[gnu::noinline]] AsyncWork(const TensorImpl& x, const Request& request, const Array* into, Overlap overlap,
                              const CallSite& site) {
    Rank& rank = x.rank();
    Schedule& schedule = rank.schedules().find(x.mesh, x.layout, request.mesh, request.layout);
    const std::byte* data = x.data;
    if (into != nullptr) {
      result_ = *into;
      if (schedule.count() == 0 && data == result_->data) return;
      if (overlaps(x, *result_)) {
        source_ = duplicate(x, x.mesh, x.layout, x.box, site)->storage;
        data = source_->block.data;
      }
      if (schedule.count() == 0) rank.queue().copy(dense_copy(x.box.count), x.element_size(), data, result_->data);
    } else if (schedule.count() == 0) {
      result_ = reinterpret(x, request.mesh, request.layout, schedule.box(), site);
    } else {
      result_ = allocate(request.mesh, request.layout, schedule.box(), site);
    }
    // Copy a source that the user could write during the transfer.
    if (overlap == Overlap::with_compute && x.is_watched() && schedule.count() > 0 && !source_) {
      source_ = snapshot(x, site)->storage;
      data = source_->block.data;
    }
    if (schedule.count() == 2) middle_ = allocate(x.mesh, x.layout, schedule.stage(0).box, site);
    if (overlap == Overlap::with_compute) {
      if (!source_) source_ = x.storage;
      schedule_ = Ref<Schedule>::share(schedule);
    }
    const bool defers = request.may_defer_release && overlap == Overlap::none && schedule.count() == 1 &&
                        schedule.stage(0).transfer.members.size() > 1 && x.storage->access == Access::ours &&
                        x.shard == nullptr && rank.is_kept_here() && rank.queue().is_host();
    start(schedule, data, request, overlap, defers, site);
    if (defers) rank.defer_release(*x.storage);
    if (source_) source_->reader = ticket_ != 0 ? ticket_ : source_->reader;
  }

  // Holds valid data only after `wait`.
  const Array& result() const { return result_; }

  Array wait(const CallSite& site) {
    if (ticket_ != 0 || !result_) usable(result_, site).rank().transport().wait(ticket_);
    source_ = {};
    middle_ = {};
    workspace_ = {};
    return std::move(result_);
  }

 private:
  static bool overlaps(const TensorImpl& a, const TensorImpl& b) {
    const auto first = reinterpret_cast<std::uintptr_t>(a.data);
    const auto second = reinterpret_cast<std::uintptr_t>(b.data);
    return first < second + to_size(b.bytes()) && second < first + to_size(a.bytes());
  }

  void start(const Schedule& schedule, const std::byte* data, const Request& request, Overlap overlap, bool defers,
             const CallSite& site) {
    Rank& rank = result_->rank();
    std::byte* workspace = rank.queue().is_host() ? nullptr : make_workspace(rank, schedule, site);
    for (int i = 0; i < schedule.count(); ++i) {
      const Stage& stage = schedule.stage(i);
      const TensorImpl& target = i + 1 < schedule.count() ? *middle_ : *result_;
      if (stage.pads) fill_identity(target, reduction_of(request.layout));
      const bool is_local = stage.transfer.kind == Collective::none;
      if (is_local && i == 0) {
        rank.queue().copy(stage.transfer.own().incoming, target.element_size(), data, target.data);
      } else {
        const Digest signature = stage.transfer.signature + request.purpose;
        Call call{&stage.transfer, data, target.data, request.combine, signature, site, nullptr, workspace, defers};
        OpScope::sign(call, rank);
        ticket_ = rank.transport().start(call, overlap);
      }
      rank.traffic().collectives += is_local ? 0 : 1;
      rank.traffic().bytes_received += stage.bytes_received;
      data = target.data;
    }
  }

  // The stages run one after another, so they share one workspace.
  [[gnu::noinline]] std::byte* make_workspace(Rank& rank, const Schedule& schedule, const CallSite& site) {
    Index bytes = 0;
    for (int i = 0; i < schedule.count(); ++i) {
      bytes = max(bytes, rank.transport().scratch_bytes(schedule.stage(i).transfer));
    }
    if (bytes == 0) return nullptr;
    workspace_ = make_storage(rank, bytes, site);
    return workspace_->block.data;
  }

  TYPESHARD_COLD void abandon() noexcept {
    if (result_->rank().is_current()) result_->rank().transport().wait_noexcept(ticket_);
  }

  Ref<Storage> source_;
  Array middle_;
  Ref<Storage> workspace_;
  Array result_;
  Ref<Schedule> schedule_;
  Ticket ticket_ = 0;
};

[[gnu::noinline]] inline Array move_to(const TensorImpl& x, const Request& request, const CallSite& site,
                                       const Array* into = nullptr) {
  return AsyncWork(x, request, into, Overlap::none, site).wait(site);
}

// All-gathers the raw bytes of x over `axes`, in group order. All members give the same number, a multiple of 4.
[[gnu::noinline]] inline Array gather_bytes(const TensorImpl& x, Mask axes, Digest purpose, const CallSite& site) {
  const Layout grid = evenly_split(x.mesh.grid().layout);
  const Layout whole = with_shape(grid, DType::i32, {2, {group_size(grid, axes), x.bytes() / 4}});
  Layout split = whole;
  for (int a = 0; a < split.axes; ++a) {
    if (has(axes, a)) split_innermost(split, a, 0);
  }
  return move_to(*alias(x, x.mesh, split, own_box(x.mesh, split)), {x.mesh, whole, nullptr, purpose}, site);
}

// Uninitialised rank-local memory, in the form that gather_bytes takes.
inline Array allocate_bytes(const DeviceMesh& mesh, Index bytes, const CallSite& site) {
  return allocate_flat(mesh, DType::i32, bytes / 4, site);
}

}  // namespace typeshard::detail
