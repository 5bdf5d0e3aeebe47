// The state that one rank of a launch owns, kept alive by its meshes and tensors and shared with no other rank.
#pragma once

#include <atomic>
#include <memory>
#include <utility>
#include <vector>

#include "typeshard/comm/transport.hpp"
#include "typeshard/core/device.hpp"
#include "typeshard/core/error.hpp"
#include "typeshard/core/ref.hpp"
#include "typeshard/runtime/device_mesh.hpp"
#include "typeshard/runtime/lineage.hpp"
#include "typeshard/runtime/memory.hpp"
#include "typeshard/runtime/reproducible.hpp"
#include "typeshard/runtime/schedule.hpp"
#include "typeshard/sharding/status.hpp"

namespace typeshard {

/// One rank's communication since its launch began.
struct Traffic {
  Index collectives = 0;
  /// Tensor data from other ranks.
  Index bytes_received = 0;
};

namespace detail {

// `rank` is -1 outside a launch.
[[noreturn]] TYPESHARD_COLD inline void fail_on(int rank, const CallSite& site, const std::string& text,
                                                const std::string& facts = {}) {
  throw Error(
      join({text, "\n  in ", site.operation, facts.empty() ? "" : ": ", facts, "\n  ",
            rank < 0 ? std::string() : join({"on rank ", rank, ", "}), "at ", site.where.file, ":", site.where.line}));
}

[[noreturn]] TYPESHARD_COLD inline void refuse(int rank, const CallSite& site, const Status& status,
                                               const AxisNames& names) {
  fail_on(rank, site, status.rule.text, describe_facts(status, names));
}

class OpScope;

struct Gradients {
  // A Tape, once a tensor has required a gradient.
  Ref<Erased> tape;
  bool is_on = true;
  bool saves_pieces = false;
  // During either run of a function given to recompute: the number of the first array that it made. Else -1.
  Index recomputed_from = -1;
  // The depth of accumulate_grad.
  int accumulating = 0;
  // What the backward pass under way multiplies its loss by: the loss scale times the micro-batch's weight.
  double loss_weight = 1;
  // FSDP learns the order of its units from these two.
  Erased* last_gathered = nullptr;
  Index units_gathered = 0;
};

class Rank final : public Memory {
 public:
  // The rank belongs to the constructing thread.
  Rank(int index, bool checks, std::unique_ptr<Queue> queue, std::unique_ptr<Transport> transport)
      : Memory(std::move(queue)), index_(index), checks_(checks), transport_(std::move(transport)) {}
  // The transport is destroyed first, since a call that is still being compared reads the mesh views for its message.
  // Those are freed in a loop, since a long list would otherwise overflow the stack.
  TYPESHARD_COLD ~Rank() override {
    transport_.reset();
    while (derived_) derived_ = std::move(derived_->next);
    while (views_) views_ = std::move(views_->next);
  }

  int index() const { return index_; }
  bool checks() const { return checks_; }
  // `LaunchOptions::bf16_products`.
  bool may_round() const { return may_round_; }
  void allow_rounding(bool is_allowed) { may_round_ = is_allowed; }
  // Null unless `LaunchOptions::reproducible` is set.
  Reproducible* reproducible() const { return static_cast<Reproducible*>(reproducible_.get()); }
  void make_reproducible(Reproducible* mode) {
    reproducible_ = Ref<Erased>(mode);
    queue_->has_fixed_width = true;
  }
  // The layout in which it holds a tensor of such a type.
  Layout as_held(const Layout& x) const { return reproducible_ ? replicated_on(x, rounded_sum_axes(x)) : x; }
  Queue& queue() const { return *queue_; }
  Transport& transport() const { return *transport_; }
  Traffic& traffic() { return traffic_; }
  // For products that overlap collectives along these axes. Checking mode reads every operand before it is used.
  ChunkSize chunk_size(const DeviceMesh& mesh, Mask axes) const {
    if (checks_ || reproducible_ || group_size(mesh.grid().layout, axes) == 1) return {};
    if (forced_chunk_size_.rows > 0) return forced_chunk_size_;
    return transport_->chunk_size({mesh.grid().layout, mesh.order(), mesh.digest(), axes});
  }
  // Lets tests run small products in chunks, on any transport.
  void force_chunk_size(const ChunkSize& size) { forced_chunk_size_ = size; }
  ScheduleCache& schedules() { return schedules_; }
  // The cached results of placement rules. Null until first use.
  Ref<Erased>& sharding_cache() { return sharding_cache_; }
  // The same for the strategies of `matmul_to`.
  Ref<Erased>& strategy_cache() { return strategy_cache_; }
  // The kernels of users' operations that have passed their signature check.
  Ref<Erased>& checked_kernels() { return checked_kernels_; }
  Gradients& gradients() { return gradients_; }
  OpScope*& op_scope() { return op_scope_; }
  // Whether lineage is ever compared: with other ranks, or with a recomputed function's other run.
  bool keeps_lineage() const { return has_peers_ || gradients_.recomputed_from >= 0; }
  LineageLog& log() const { return *log_; }
  // Shares the log of this rank on another device, so that tensors keep their lineage between the two.
  void share_log_of(const Rank& rank) { log_ = rank.log_; }
  Index arrays_made() const { return arrays_made_; }
  Index count_array() { return arrays_made_++; }

  bool is_current() const { return owner_.load(std::memory_order_relaxed) == current_thread_id(); }

  void require_current(const CallSite& site) const {
    if (!is_current()) fail_on_wrong_thread(site);
  }

  // Ends the launch for this rank, once its started collectives have finished.
  TYPESHARD_COLD void close() {
    reproducible_ = {};
    gradients_.tape = {};
    orders_ = nullptr;
    transport_.reset();
    owner_.store(no_thread);
    unbind();
  }

  // Interns rank orders with the launch's other threads, until `close`.
  void share_orders(SharedOrders& orders) { orders_ = &orders; }

  // Another view of the launch's ranks, which tensors may be redistributed to and from.
  const DeviceMesh& arrange(const Grid& grid, const std::vector<int>& order) {
    schedules_.allow_views();
    return intern_mesh(grid, order);
  }

  // The submesh of `mesh` that keeps `axes`; if that is null, the same ranks in the same order. Only the first call
  // takes time proportional to the world size.
  TYPESHARD_COLD const DeviceMesh& derive(const DeviceMesh& mesh, const Grid& grid, const int* axes) {
    Digest key = mix_splits(mix_index(mesh.digest(), grid.layout.axes), grid.layout);
    for (int a = 0; a < grid.layout.axes; ++a) {
      key = mix_text(mix_index(mix_index(key, axes != nullptr ? axes[a] : -1), grid.layout.size[a]), grid.names.at[a]);
    }
    for (const Derived* known = derived_.get(); known != nullptr; known = known->next.get()) {
      if (known->key == key) return known->view;
    }
    const DeviceMesh& view = arrange(grid, axes != nullptr ? mesh.order_along(axes, grid.layout.axes) : mesh.order());
    derived_ = Ref<Derived>(new Derived(key, view, derived_));
    return view;
  }

  // Like `arrange`, but does not compile in redistribution between views. Equal meshes are one object, and are
  // compared by address.
  TYPESHARD_COLD const DeviceMesh& intern_mesh(const Grid& grid, const std::vector<int>& order) {
    has_peers_ = order.size() > 1 && queue_->holds_data();
    if (!log_) log_ = Ref<LineageLog>(new LineageLog(has_peers_));
    Ref<RankOrder> own(new RankOrder(order, group_size(grid.layout, ~Mask{0})));
    Ref<View> view(new View(*this, grid, orders_ != nullptr ? orders_->share(std::move(own)) : std::move(own)));
    for (const View* known = views_.get(); known != nullptr; known = known->next.get()) {
      if (known->mesh.digest() == view->mesh.digest()) return known->mesh;
    }
    view->next = std::move(views_);
    views_ = std::move(view);
    return views_->mesh;
  }

  // The mesh of only this rank, with no axes, which rank-local tensors use.
  const DeviceMesh& alone() {
    if (alone_ == nullptr) alone_ = &intern_mesh(Grid{}, views_->mesh.order());
    return *alone_;
  }

  // Earlier allocators stay alive for the blocks that they gave out.
  void set_allocator(std::shared_ptr<Allocator> allocator) {
    use_allocator(allocator.get());
    user_allocators_ = Ref<Erased>(new KeptAllocator(std::move(allocator), user_allocators_));
  }

  Block allocate(Index bytes, const CallSite& site) {
    if (bytes == 0) return {};
    const Block block = try_to_allocate(bytes);
    if (block.data == nullptr) fail_to_allocate(bytes, site);
    return block;
  }

  Ref<Storage> empty_storage(Access access) {
    return Ref<Storage>(new (allocate_storage_object()) Storage(*this, {}, access));
  }

  // Uninitialised.
  Ref<Storage> make_storage(Index bytes, const CallSite& site) {
    Ref<Storage> storage = empty_storage(Access::ours);
    storage->block = allocate(bytes, site);
    return storage;
  }

 private:
  // A destroyed transport has already waited for its peers.
  void await_peer_reads() noexcept override {
    if (transport_) transport_->await_peer_reads();
  }

  // Type-erased, so that only a program that sets an allocator compiles std::shared_ptr.
  struct KeptAllocator : Erased {
    KeptAllocator(std::shared_ptr<Allocator> own, Ref<Erased> before)
        : allocator(std::move(own)), earlier(std::move(before)) {}

    std::shared_ptr<Allocator> allocator;
    Ref<Erased> earlier;
  };

  struct Derived : Counted {
    Derived(Digest digest, const DeviceMesh& result, Ref<Derived> rest)
        : key(digest), view(result), next(std::move(rest)) {}

    Digest key;
    const DeviceMesh& view;
    Ref<Derived> next;
  };

  struct View : Counted {
    View(Rank& rank, const Grid& grid, Ref<RankOrder> order) : mesh(rank, rank.index_, grid, std::move(order)) {}

    DeviceMesh mesh;
    Ref<View> next;
  };

  [[noreturn]] TYPESHARD_COLD void fail_on_wrong_thread(const CallSite& site) const {
    if (owner_.load() == no_thread) {
      fail(site,
           {"a tensor or mesh of rank ", index_, " was used after its launch ended; take values out with to_vector"});
    }
    fail(site, {"a tensor or mesh of rank ", index_, " was used on another rank or thread; each rank makes its own"});
  }

  [[noreturn]] TYPESHARD_COLD void fail_to_allocate(Index bytes, const CallSite& site) {
    fail_on(index_, site, "typeshard: out of memory; split the tensor over more ranks, or free others first",
            join({"needed ", bytes, " bytes, with ", memory().bytes_in_use, " in use"}));
  }

  int index_;
  bool checks_;
  bool may_round_ = false;
  bool has_peers_ = false;
  std::atomic<ThreadId> owner_{current_thread_id()};
  // Declared before the transport, whose calls point to the log.
  Ref<LineageLog> log_;
  OpScope* op_scope_ = nullptr;
  std::unique_ptr<Transport> transport_;
  Traffic traffic_;
  ChunkSize forced_chunk_size_;
  SharedOrders* orders_ = nullptr;
  Ref<View> views_;
  Ref<Derived> derived_;
  const DeviceMesh* alone_ = nullptr;
  ScheduleCache schedules_;
  Gradients gradients_;
  Index arrays_made_ = 0;
  Ref<Erased> sharding_cache_;
  Ref<Erased> strategy_cache_;
  Ref<Erased> checked_kernels_;
  Ref<Erased> user_allocators_;
  Ref<Erased> reproducible_;
};

// Throws if a placement rule failed, with the text of the compile error.
inline void require(const Status& status, const DeviceMesh& mesh, const CallSite& site) {
  if (!status.ok()) refuse(mesh.rank().index(), site, status, mesh.names());
}

[[noreturn]] TYPESHARD_COLD inline void refuse_as_irreproducible(const Rank& rank, const CallSite& site,
                                                                 const char* what) {
  fail_on(rank.index(), site, join({"typeshard: reproducible mode refuses ", what}));
}

// For a call that takes or gives the terms of a tensor whose type has this layout.
inline void require_no_terms(const Rank& rank, const Layout& declared, const CallSite& site) {
  if (rank.reproducible() == nullptr || rounded_sum_axes(declared) == 0) return;
  refuse_as_irreproducible(rank, site,
                           "the terms of a floating Partial<Sum>, which depend on the mesh; redistribute it before "
                           "reading a piece, and make one by summing over a split dimension");
}

// Device memory for the length of one operation.
class Workspace {
 public:
  Workspace(Rank& rank, Index bytes, const CallSite& site) : rank_(rank), block_(rank.allocate(bytes, site)) {}
  Workspace(const Workspace&) = delete;
  ~Workspace() { rank_.deallocate(block_); }

  std::byte* data() const { return block_.data; }

 private:
  Rank& rank_;
  Block block_;
};

}  // namespace detail
}  // namespace typeshard
