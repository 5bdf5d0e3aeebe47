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
  // If set, only this part travels, and the buffers hold what it says.
  const Chunk* chunk = nullptr;
  bool overlaps_product = false;
};

inline bool communicates(const Layout& from, const Layout& to) {
  const Route route = route_between(from, to);
  return route.count > 0 && route.step[0].kind != Collective::none;
}

// Whether the transport can move x into that layout from strided memory, and to strided memory.
inline bool follows_strides(const TensorImpl& x, const Layout& to) {
  return x.rank().queue().is_host() && (partial_axes(x.layout) | partial_axes(to)) == 0;
}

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
    const Chunk* chunk = request.chunk;
    if (chunk != nullptr) schedule_ = rank.schedules().of_chunk(x.mesh, x.layout, request.layout, *chunk);
    Schedule& schedule = schedule_ ? *schedule_ : rank.schedules().find(x.mesh, x.layout, request.mesh, request.layout);
    Call call{nullptr, x.data, nullptr, request.combine, request.purpose + (request.overlaps_product ? 1 : 0), site};
    call.overlaps_product = request.overlaps_product;
    call.source_strides = x.strides;
    if (into != nullptr) {
      result_ = *into;
      if (schedule.count() == 0 && x.data == result_->data && x.strides == result_->strides) return;
    } else if (schedule.count() == 0) {
      result_ = reinterpret(x, request.mesh, request.layout, schedule.box(), site);
      return;
    } else {
      result_ = allocate(request.mesh, request.layout, schedule.box(), site);
    }
    // The source is copied if it could be written during the transfer, or if the transport cannot follow its strides.
    if ((into != nullptr && overlaps(x, *result_)) || (overlap == Overlap::with_compute && x.is_watched()) ||
        (x.strides != nullptr && !follows_strides(x, request.layout))) {
      source_ = duplicate(x, x.mesh, x.layout, x.box, site)->storage;
      call.source = source_->block.data;
      call.source_strides = nullptr;
    }
    if (schedule.count() == 0) {
      const Copy all = copy_between(x.box, x.box, call.source_strides, result_->strides);
      rank.queue().copy(all, x.element_size(), call.source, result_->data);
    }
    if (schedule.count() == 2) middle_ = allocate(x.mesh, x.layout, schedule.stage(0).box, site);
    if (overlap == Overlap::with_compute) {
      if (!source_) source_ = x.storage;
      schedule_ = Ref<Schedule>::share(schedule);
    }
    call.defers_release = request.may_defer_release && overlap == Overlap::none && schedule.count() == 1 &&
                          schedule.stage(0).transfer.members.size() > 1 && x.storage->access == Access::ours &&
                          x.shard == nullptr && rank.is_kept_here() && rank.queue().is_host();
    const Traffic traffic = rank.traffic();
    start(schedule, call, overlap);
    if (chunk != nullptr && chunk->count > 0) rank.traffic() = traffic;
    if (call.defers_release) rank.defer_release(*x.storage);
    if (source_) source_->reader = ticket_ != 0 ? ticket_ : source_->reader;
  }

  // Holds valid data only after `wait`.
  const Array& result() const { return result_; }

  Array wait(const CallSite& site) {
    if (ticket_ != 0 || !result_) described(result_, site).rank().transport().wait(ticket_);
    source_ = {};
    middle_ = {};
    workspace_ = {};
    return std::move(result_);
  }

 private:
  // The address after the last element.
  static std::uintptr_t end_of(const TensorImpl& x) {
    Index last = x.strides != nullptr ? 0 : x.box.count - 1;
    for (int d = 0; x.strides != nullptr && d < x.box.dims; ++d) last += (x.box.extent[d] - 1) * x.strides->at[d];
    return reinterpret_cast<std::uintptr_t>(x.data) + to_size((last + 1) * x.element_size());
  }

  static bool overlaps(const TensorImpl& a, const TensorImpl& b) {
    return reinterpret_cast<std::uintptr_t>(a.data) < end_of(b) && reinterpret_cast<std::uintptr_t>(b.data) < end_of(a);
  }

  // `call` comes with its source, and with the request's purpose as its signature.
  void start(const Schedule& schedule, Call& call, Overlap overlap) {
    Rank& rank = result_->rank();
    const Digest purpose = call.signature;
    call.workspace = rank.queue().is_host() ? nullptr : make_workspace(rank, schedule, call.site);
    for (int i = 0; i < schedule.count(); ++i) {
      const Stage& stage = schedule.stage(i);
      const TensorImpl& target = i + 1 < schedule.count() ? *middle_ : *result_;
      if (stage.pads) fill_identity(target, reduction_of(result_->layout));
      call.transfer = &stage.transfer;
      call.result = target.data;
      call.result_strides = target.strides;
      const bool is_local = stage.transfer.kind == Collective::none;
      if (is_local && i == 0) {
        rank.queue().copy(call.local_copy(), target.element_size(), call.source, target.data);
      } else {
        call.signature = stage.transfer.signature + purpose;
        OpScope::sign(call, rank);
        ticket_ = rank.transport().start(call, overlap);
      }
      rank.traffic().collectives += is_local ? 0 : 1;
      rank.traffic().bytes_received += stage.bytes_received;
      call.source = target.data;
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
