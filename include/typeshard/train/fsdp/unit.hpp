// An FSDP unit: parameters that are all-gathered in one collective, and whose gradients are reduce-scattered in one.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "typeshard/autograd/engine.hpp"
#include "typeshard/train/fsdp/param_sharding.hpp"

namespace typeshard::detail::fsdp {

class Unit final : public autograd::FsdpHook {
 public:
  // `module_size` is the number of tensors in the module that was passed to fully_shard.
  Unit(Rank& rank, std::size_t module_size, bool keep_gathered, SourceLocation where)
      : rank_(Ref<Rank>::share(rank)), module_size_(module_size), keep_gathered_(keep_gathered), where_(where) {}
  ~Unit() override {
    if (rank_->gradients().last_gathered == this) rank_->gradients().last_gathered = nullptr;
  }

  std::size_t size() const { return params_.size(); }

  // Notes that fully_shard was later called on a module of `module_size` tensors that contains this whole unit.
  void note_parent(std::size_t module_size) {
    if (module_size > module_size_ && module_size < parent_size_) parent_size_ = module_size;
  }

  // Whether this unit is nested in a module of that size, whose `Gathered` must then leave it sharded.
  bool is_nested_in(std::size_t module_size) const { return module_size >= parent_size_; }

  // Shards x, which is Replicate along `axis`, and frees its unsharded memory.
  void add_param(TensorImpl& x, int axis, const CallSite& site) {
    Param param{choose_sharding(x, axis)};
    OpScope scope(*rank_, site);
    scope.add_operand(x);
    param.shard = move_to(x, {x.mesh, param.sharding.layout}, site);
    scope.finish(*param.shard);
    label(*param.shard, Holding::parameters);
    autograd::Engine& engine = autograd::Engine::of(*rank_);
    const Ref<Erased> before = x.origin;
    autograd::GradNode* tracked = autograd::origin_of(x);
    autograd::GradNode& leaf = engine.make_leaf(x, site);
    if (tracked != nullptr && tracked->is_leaf()) {
      autograd::GradNode& own = engine.make_leaf(*param.shard, site);
      own.sequence = leaf.sequence;
      own.gradient_lineage = tracked->gradient_lineage;
      tracked->is_freed = true;
      if (tracked->gradient) own.gradient = move_to(*tracked->gradient, {x.mesh, param.sharding.layout}, site);
    }
    leaf.fsdp_hook = Ref<autograd::FsdpHook>::share(*this);
    leaf.slot = static_cast<int>(params_.size());
    param.number = leaf.sequence;
    bytes_ += autograd::largest_bytes(param.sharding.layout);

    std::size_t p = 0;
    while (p < buckets_.size() && !can_share_buffer(params_[buckets_[p].slots[0]].sharding, param.sharding)) ++p;
    if (p == buckets_.size()) buckets_.emplace_back();
    buckets_[p].slots.push_back(params_.size());
    param.offset = std::exchange(buckets_[p].width, buckets_[p].width + param.sharding.width);
    x.shard = param.shard.get();
    if (x.views) x.views->is_stale = true;
    x.exposed_by = {};
    drop_memory(x);
    params_.push_back(std::move(param));
  }

  // Begins a `Gathered` scope. Collective.
  void open(const CallSite& site) {
    Gradients& state = rank_->gradients();
    const bool is_in_pass = autograd::Engine::of(*rank_).is_in_pass();
    is_recomputing_ = is_recomputing_ || is_in_pass;
    unshard(site);
    if (open_scopes_ == 0 && !is_in_pass) {
      if (first_use_ == 0) first_use_ = ++state.units_gathered;
      auto* previous = static_cast<Unit*>(std::exchange(state.last_gathered, this));
      // Returning to an earlier unit, as for a tied head, is no guide to what to prefetch.
      const bool is_later = previous == nullptr || previous->first_use_ < first_use_;
      if (is_later && previous != nullptr) previous->next_forward_ = Ref<Unit>::share(*this);
      if (is_later && next_forward_) next_forward_->start_unshard(Overlap::with_compute, site);
    }
    ++open_scopes_;
  }

  void close() noexcept {
    if (--open_scopes_ == 0 && !(keep_gathered_ && rank_->gradients().is_on) && pending_gradients_ == 0) reshard();
  }

  // Points the user's tensor x at the gathered parameter, until `unbind`.
  void bind(TensorImpl& x, int slot) {
    Param& param = params_[to_size(slot)];
    x.storage = param.unsharded->storage;
    x.data = param.unsharded->data;
    x.version = param.version;
    x.lineage = param.shard->lineage;
    x.views = {};
    ++param.bindings;
  }

  void unbind(TensorImpl& x, int slot) noexcept {
    if (--params_[to_size(slot)].bindings == 0) drop_memory(x);
  }

  const Array& shard(int slot) const override { return params_[to_size(slot)].shard; }

  bool expect(int slot, bool is_read, FsdpHook* previous) override {
    rank_->gradients().last_gathered = nullptr;
    if (!std::exchange(params_[to_size(slot)].is_expected, true)) ++pending_gradients_;
    if (!is_read || std::exchange(is_read_, true)) return false;
    if (previous != nullptr) static_cast<Unit*>(previous)->next_backward_ = this;
    return true;
  }

  Array restore(int slot, const CallSite& site) override {
    const Param& param = params_[to_size(slot)];
    if (!param.unsharded || !is_up_to_date()) unshard(site);
    // The first half of this unit's backward overlaps the previous unit's reduce-scatter, and the second half the next
    // unit's all-gather.
    bytes_read_ += autograd::largest_bytes(param.sharding.layout);
    if (2 * bytes_read_ >= bytes_) prefetch_backward(site);
    return param.unsharded;
  }

  void arrive(int slot, Array gradient, autograd::Reducer& reducer) override {
    Param& param = params_[to_size(slot)];
    const bool stays = open_scopes_ > 0 || (keep_gathered_ && rank_->gradients().accumulating > 0);
    param.gradient = std::move(gradient);
    if (!stays && !is_recomputing_) param.unsharded = {};
    if (--pending_gradients_ > 0) return;
    if (!stays) reshard();
    for (const Bucket& bucket : buckets_) reduce_scatter(bucket, reducer);
    reset();
  }

  void reset() noexcept override {
    for (Param& param : params_) {
      param.is_expected = false;
      param.gradient = {};
    }
    if (std::exchange(pending_gradients_, 0) > 0 && open_scopes_ == 0) reshard();
    is_read_ = is_recomputing_ = false;
    bytes_read_ = 0;
    next_backward_ = nullptr;
  }

 private:
  struct Param {
    ParamSharding sharding;
    Array shard{};
    // Where the shard starts in a row of its bucket's buffer.
    Index offset = 0;
    // The leaf's sequence number: the same on every rank, unless the ranks have different parameters.
    Index number = 0;
    // The version of the shard from which `unsharded` was, or is being, gathered.
    Index version = -1;
    Array unsharded{};
    Array gradient{};
    int bindings = 0;
    bool is_expected = false;
  };

  // Parameters of one element type and process group, which share a flat buffer. Most units have one bucket.
  struct Bucket {
    std::vector<std::size_t> slots;
    Index width = 0;
    AsyncWork work;
  };

  static void drop_memory(TensorImpl& x) noexcept {
    x.storage = {};
    x.data = nullptr;
    x.views = {};
  }

  bool is_up_to_date() const {
    return std::ranges::all_of(params_, [](const Param& param) { return param.version == param.shard->version; });
  }

  bool is_unsharded() const {
    return is_up_to_date() && std::ranges::all_of(params_, [](const Param& param) { return bool(param.unsharded); });
  }

  void reshard() noexcept {
    for (Param& param : params_) param.unsharded = {};
  }

  void prefetch_backward(const CallSite& site) {
    Unit* next = std::exchange(next_backward_, nullptr);
    if (next == nullptr) return;
    autograd::Engine::of(*rank_).reducer().wait_pending();
    next->start_unshard(Overlap::with_compute, site);
  }

  void start_unshard(Overlap overlap, const CallSite& site) {
    if (is_unsharded() || (is_gather_pending_ && is_up_to_date())) return;
    reshard();
    for (Bucket& bucket : buckets_) {
      bucket.work = {};
      const ParamSharding& first = params_[bucket.slots[0]].sharding;
      if (first.ranks == 1) continue;
      const Array own = allocate(*first.mesh, buffer_layout(first, bucket.width, detail::shard(0)), site);
      OpScope scope(*rank_, Lineage{});
      Digest tag = 0;
      for (const std::size_t slot : bucket.slots) {
        const Param& param = params_[slot];
        const TensorImpl& shard = *param.shard;
        copy(shard, *alias(*own, shard.mesh, shard.layout, shard.box, param.offset), dense_copy(shard.box.count));
        tag = mix_index(tag, param.number);
        scope.add_lineage(shard.lineage);
      }
      const Layout all = buffer_layout(first, bucket.width, {});
      bucket.work = AsyncWork(*own, {*first.mesh, all, nullptr, tag}, nullptr, overlap, site);
      label(*own, Holding::gathered);
      label(*bucket.work.result(), Holding::gathered);
    }
    for (Param& param : params_) param.version = param.shard->version;
    is_gather_pending_ = true;
  }

  void unshard(const CallSite& site) {
    start_unshard(Overlap::none, site);
    if (!std::exchange(is_gather_pending_, false)) return;
    for (Bucket& bucket : buckets_) {
      const Array all = params_[bucket.slots[0]].sharding.ranks > 1 ? bucket.work.wait(site) : Array();
      for (const std::size_t slot : bucket.slots) {
        Param& param = params_[slot];
        const ParamSharding& sharding = param.sharding;
        const Layout unsharded = replicated_on(sharding.layout, bit(sharding.axis));
        param.unsharded = all ? allocate(*sharding.mesh, unsharded, site)
                              : alias(*param.shard, *sharding.mesh, unsharded, param.shard->box);
        if (all) sharding.unpack(*all, param.offset, *param.unsharded);
        label(*param.unsharded, Holding::gathered);
      }
    }
  }

  // A gradient that is not Partial along the FSDP axis is only sliced; the others share one reduce-scatter.
  void reduce_scatter(const Bucket& bucket, autograd::Reducer& reducer) {
    const CallSite site{"the gradients of fully_shard", where_};
    Index width = 0;
    Index most_bytes = 0;
    bool has_gaps = false;
    for (const std::size_t slot : bucket.slots) {
      Param& param = params_[slot];
      if (!param.gradient) continue;
      const ParamSharding& sharding = param.sharding;
      if (sharding.ranks > 1 && param.gradient->layout.placement[sharding.axis].is_partial()) {
        width += sharding.width;
        most_bytes += autograd::largest_bytes(param.gradient->layout);
        has_gaps = has_gaps || !sharding.is_even();
      } else {
        const Array unsharded = std::move(param.gradient);
        const Layout layout = sharding.applied_to(unsharded->layout);
        reducer.receive(*autograd::origin_of(*param.shard), move_to(*unsharded, {*sharding.mesh, layout}, site));
      }
    }
    if (most_bytes == 0) return;

    reducer.wait_pending();
    const ParamSharding& first = params_[bucket.slots[0]].sharding;
    const Array terms = allocate(*first.mesh, buffer_layout(first, width, partial(Reduction::sum)), site);
    if (has_gaps) fill_identity(*terms, Reduction::sum);
    Ref<autograd::BucketEntry> entries;
    Index offset = 0;
    for (const std::size_t slot : bucket.slots) {
      Param& param = params_[slot];
      const Array unsharded = std::move(param.gradient);
      if (!unsharded) continue;
      param.sharding.pack(*unsharded, *terms, offset);
      entries = Ref<autograd::BucketEntry>(
          new autograd::BucketEntry(*autograd::origin_of(*param.shard), {}, std::move(entries)));
      entries->offset = std::exchange(offset, offset + param.sharding.width);
      entries->layout = param.sharding.applied_to(unsharded->layout);
    }
    reducer.send(terms, buffer_layout(first, width, detail::shard(0)), std::move(entries), most_bytes, site);
  }

  Ref<Rank> rank_;
  std::size_t module_size_;
  std::size_t parent_size_ = SIZE_MAX;
  bool keep_gathered_;
  SourceLocation where_;
  std::vector<Param> params_;
  std::vector<Bucket> buckets_;
  // The total size of the parameters' largest shards.
  Index bytes_ = 0;
  int open_scopes_ = 0;
  bool is_gather_pending_ = false;

  // The unit to prefetch, learnt from the previous forward pass. Its `first_use_` is later, so no cycle can form.
  Ref<Unit> next_forward_;
  Index first_use_ = 0;

  // The state of the current backward pass, whose graph keeps the units alive.
  Unit* next_backward_ = nullptr;
  int pending_gradients_ = 0;
  Index bytes_read_ = 0;
  bool is_read_ = false;
  // Opened by `recompute` during this backward pass, which may open it again.
  bool is_recomputing_ = false;
};

}  // namespace typeshard::detail::fsdp
