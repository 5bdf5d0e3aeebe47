// Everything that one rank of one launch owns. Meshes and tensors keep it alive, and nothing else is shared.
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
                                                const std::string& facts) {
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
  // Inside either run of a function that was given to recompute: the number of the first array that it made. Else -1.
  Index recomputed_from = -1;
  // The depth of accumulate_grad.
  int accumulating = 0;
  // What the backward pass under way multiplies its loss by: the loss scale times the micro-batch's weight.
  double loss_weight = 1;
  // From these, FSDP learns the order of its units.
  Erased* last_gathered = nullptr;
  Index units_gathered = 0;
};

class Rank final : public Memory {
 public:
  // Belongs to the thread that makes it.
  Rank(int index, bool checks, std::unique_ptr<Queue> queue, std::unique_ptr<Transport> transport)
      : Memory(std::move(queue)), index_(index), checks_(checks), transport_(std::move(transport)) {}
  Rank(const Rank&) = delete;
  Rank& operator=(const Rank&) = delete;
  // The transport goes first, since a call that is still being compared describes itself from the views.
  TYPESHARD_COLD ~Rank() override { transport_.reset(); }

  int index() const { return index_; }
  bool checks() const { return checks_; }
  // `LaunchOptions::bf16_products`.
  bool may_round() const { return may_round_; }
  void allow_rounding(bool is_allowed) { may_round_ = is_allowed; }
  Queue& queue() const { return *queue_; }
  Transport& transport() const { return *transport_; }
  Traffic& traffic() { return traffic_; }
  ScheduleCache& schedules() { return schedules_; }
  // What placement rules have answered, once one has been asked.
  Ref<Erased>& answers() { return answers_; }
  // The kernels of users' operations that have passed the test of their signature.
  Ref<Erased>& checked_kernels() { return checked_kernels_; }
  Gradients& gradients() { return gradients_; }
  OpScope*& op_scope() { return op_scope_; }
  // Whether anything would compare a lineage: other ranks, or a recomputed function's other run.
  bool keeps_lineage() const { return has_peers_ || gradients_.recomputed_from >= 0; }
  LineageLog& log() const { return *log_; }
  // For another device of the same rank, so that tensors keep their lineage between the two.
  void share_log_of(const Rank& rank) { log_ = rank.log_; }
  Index arrays_made() const { return arrays_made_; }
  Index count_array() { return arrays_made_++; }

  bool is_current() const { return owner_.load(std::memory_order_relaxed) == this_thread_mark(); }

  void require_current(const CallSite& site) const {
    if (!is_current()) fail_as_stranger(site);
  }

  // Ends the launch for this rank, once its started collectives have finished.
  TYPESHARD_COLD void close() {
    gradients_.tape = {};
    orders_ = nullptr;
    transport_.reset();
    owner_.store(no_thread);
    let_go();
  }

  // With the other threads of the launch, until `close`.
  void share_orders(SharedOrders& orders) { orders_ = &orders; }

  // A further view of the launch's ranks.
  const DeviceMesh& arrange(const Grid& grid, const std::vector<int>& order) {
    schedules_.allow_views();
    return first_mesh(grid, order);
  }

  // The view of `mesh` whose axes are these of its own; with null, the same ranks in the same order. Only the first
  // call takes time in proportion to the launch.
  TYPESHARD_COLD const DeviceMesh& derive(const DeviceMesh& mesh, const Grid& grid, const int* axes) {
    Digest key = mix_index(mesh.digest(), grid.layout.axes);
    for (int a = 0; a < grid.layout.axes; ++a) {
      key = mix_text(mix_index(mix_index(key, axes != nullptr ? axes[a] : -1), grid.layout.size[a]), grid.names.at[a]);
    }
    for (const Erased* link = derived_.get(); link != nullptr;) {
      const auto& known = static_cast<const Derived&>(*link);
      if (known.key == key) return known.view;
      link = known.next.get();
    }
    const DeviceMesh& view = arrange(grid, axes != nullptr ? mesh.order_along(axes, grid.layout.axes) : mesh.order());
    derived_ = Ref<Erased>(new Derived(key, view, derived_));
    return view;
  }

  // Like `arrange`, for a mesh that tensors move to from no other. Equal ones are one object, and are compared by
  // address.
  TYPESHARD_COLD const DeviceMesh& first_mesh(const Grid& grid, const std::vector<int>& order) {
    has_peers_ = order.size() > 1 && queue_->holds_data();
    if (!log_) log_ = Ref<LineageLog>(new LineageLog(has_peers_));
    Ref<RankOrder> own(new RankOrder(order, group_size(grid.layout, ~Mask{0})));
    Ref<View> view(new View(*this, grid, orders_ != nullptr ? orders_->share(std::move(own)) : std::move(own)));
    for (const View* known = views_.get(); known != nullptr; known = known->next.get()) {
      if (known->device_mesh.digest() == view->device_mesh.digest()) return known->device_mesh;
    }
    view->next = std::move(views_);
    views_ = std::move(view);
    return views_->device_mesh;
  }

  // The mesh of this rank alone, with no axes, on which rank-local tensors lie.
  const DeviceMesh& alone() {
    if (alone_ == nullptr) alone_ = &first_mesh(Grid{}, views_->device_mesh.order());
    return *alone_;
  }

  // Earlier allocators stay alive for the blocks that they gave out.
  void set_allocator(std::shared_ptr<Allocator> allocator) {
    use_allocator(allocator.get());
    adopted_ = Ref<Erased>(new KeptAllocator(std::move(allocator), adopted_));
  }

  Block allocate(Index bytes, const CallSite& site) {
    if (bytes == 0) return {};
    const Block block = try_to_allocate(bytes);
    if (block.data == nullptr) fail_to_allocate(bytes, site);
    return block;
  }

  // With no block.
  Ref<Storage> empty_storage(Access access) {
    return Ref<Storage>(new (room_for_storage()) Storage(*this, {}, access));
  }

  // Uninitialised.
  Ref<Storage> make_storage(Index bytes, const CallSite& site) {
    Ref<Storage> storage = empty_storage(Access::ours);
    storage->block = allocate(bytes, site);
    return storage;
  }

 private:
  // A transport that has gone has waited for them.
  void await_borrowers() noexcept override {
    if (transport_) transport_->settle();
  }

  // Behind a base, so that only a program that sets an allocator compiles std::shared_ptr.
  struct KeptAllocator : Erased {
    KeptAllocator(std::shared_ptr<Allocator> own, Ref<Erased> before)
        : allocator(std::move(own)), earlier(std::move(before)) {}

    std::shared_ptr<Allocator> allocator;
    Ref<Erased> earlier;
  };

  struct Derived : Erased {
    Derived(Digest recipe, const DeviceMesh& result, Ref<Erased> rest)
        : key(recipe), view(result), next(std::move(rest)) {}

    Digest key;
    const DeviceMesh& view;
    Ref<Erased> next;
  };

  struct View : Counted {
    View(Rank& rank, const Grid& grid, Ref<RankOrder> order) : device_mesh(rank, rank.index_, grid, std::move(order)) {}

    DeviceMesh device_mesh;
    Ref<View> next;
  };

  [[noreturn]] TYPESHARD_COLD void fail_as_stranger(const CallSite& site) const {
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
  std::atomic<ThreadMark> owner_{this_thread_mark()};
  // Before the transport, whose calls point to it.
  Ref<LineageLog> log_;
  OpScope* op_scope_ = nullptr;
  std::unique_ptr<Transport> transport_;
  Traffic traffic_;
  SharedOrders* orders_ = nullptr;
  Ref<View> views_;
  Ref<Erased> derived_;
  const DeviceMesh* alone_ = nullptr;
  ScheduleCache schedules_;
  Gradients gradients_;
  Index arrays_made_ = 0;
  Ref<Erased> answers_;
  Ref<Erased> checked_kernels_;
  Ref<Erased> adopted_;
};

// Throws what a rule refused, in the words of the compile error.
inline void require(const Status& status, const DeviceMesh& mesh, const CallSite& site) {
  if (!status.ok()) refuse(mesh.rank().index(), site, status, mesh.names());
}

// Device memory for the length of one operation.
class Workspace {
 public:
  Workspace(Rank& rank, Index bytes, const CallSite& site) : rank_(rank), block_(rank.allocate(bytes, site)) {}
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace() { rank_.deallocate(block_); }

  std::byte* data() const { return block_.data; }

 private:
  Rank& rank_;
  Block block_;
};

}  // namespace detail
}  // namespace typeshard
