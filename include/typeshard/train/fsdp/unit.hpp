// Parameters that are gathered together and whose gradients are reduce-scattered together: one unit of FSDP.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "typeshard/autograd/engine.hpp"
#include "typeshard/train/fsdp/message.hpp"

namespace typeshard::detail::fsdp {

class Unit final : public autograd::FsdpHook {
 public:
  // `listed` counts the tensors of the part of the model that it was made from.
  Unit(Rank& rank, std::size_t listed, bool keeps, SourceLocation where)
      : rank_(Ref<Rank>::share(rank)), listed_(listed), keeps_(keeps), where_(where) {}
  Unit(const Unit&) = delete;
  Unit& operator=(const Unit&) = delete;
  ~Unit() override {
    if (rank_->gradients().last_gathered == this) rank_->gradients().last_gathered = nullptr;
  }

  std::size_t size() const { return members_.size(); }

  // A part of so many tensors, all of this unit's among them, has been sharded later.
  void enclose(std::size_t listed) {
    if (listed > listed_ && listed < enclosure_) enclosure_ = listed;
  }

  // Whether a part of so many tensors leaves this unit to a scope of its own.
  bool is_inside(std::size_t listed) const { return listed >= enclosure_; }

  // Takes over x, which is Replicate along `axis`, and leaves it without memory.
  void adopt(TensorImpl& x, int axis, const CallSite& site) {
    Member member{cut_along(x, axis)};
    OpScope scope(*rank_, site);
    scope.add_operand(x);
    member.shard = move_to(x, {x.mesh, member.cut.layout}, site);
    scope.finish(*member.shard);
    label(*member.shard, Holding::parameters);
    autograd::Engine& engine = autograd::Engine::of(*rank_);
    const Ref<Erased> before = x.origin;
    autograd::GradNode* tracked = autograd::origin_of(x);
    autograd::GradNode& leaf = engine.make_leaf(x, site);
    if (tracked != nullptr && tracked->is_leaf()) {
      autograd::GradNode& own = engine.make_leaf(*member.shard, site);
      own.sequence = leaf.sequence;
      own.gradient_lineage = tracked->gradient_lineage;
      tracked->is_spent = true;
      if (tracked->gradient) own.gradient = move_to(*tracked->gradient, {x.mesh, member.cut.layout}, site);
    }
    leaf.fsdp_hook = Ref<autograd::FsdpHook>::share(*this);
    leaf.slot = static_cast<int>(members_.size());
    member.number = leaf.sequence;
    bytes_ += autograd::largest_bytes(member.cut.layout);

    std::size_t p = 0;
    while (p < parts_.size() && !travel_together(members_[parts_[p].slots[0]].cut, member.cut)) ++p;
    if (p == parts_.size()) parts_.emplace_back();
    parts_[p].slots.push_back(members_.size());
    x.shard = member.shard.get();
    if (x.views) x.views->is_stale = true;
    x.exposed_by = {};
    drop_memory(x);
    members_.push_back(std::move(member));
  }

  // A scope in which the parameters are used begins. Collective.
  void open(const CallSite& site) {
    Gradients& state = rank_->gradients();
    const bool is_in_pass = autograd::Engine::of(*rank_).is_in_pass();
    is_held_ = is_held_ || is_in_pass;
    gather(site);
    if (users_ == 0 && !is_in_pass) {
      if (first_use_ == 0) first_use_ = ++state.units_gathered;
      auto* previous = static_cast<Unit*>(std::exchange(state.last_gathered, this));
      // Going back to an earlier unit, as for a tied head, says nothing about what comes next.
      const bool goes_on = previous == nullptr || previous->first_use_ < first_use_;
      if (goes_on && previous != nullptr) previous->next_forward_ = Ref<Unit>::share(*this);
      if (goes_on && next_forward_) next_forward_->start(Overlap::with_compute, site);
    }
    ++users_;
  }

  void close() noexcept {
    if (--users_ == 0 && !(keeps_ && rank_->gradients().is_on) && expected_ == 0) free_all();
  }

  void lend(TensorImpl& x, int slot) {
    Member& member = members_[to_size(slot)];
    x.storage = member.whole->storage;
    x.data = member.whole->data;
    x.version = member.version;
    x.lineage = member.shard->lineage;
    x.views = {};
    ++member.loans;
  }

  void take_back(TensorImpl& x, int slot) noexcept {
    if (--members_[to_size(slot)].loans == 0) drop_memory(x);
  }

  const Array& shard(int slot) const override { return members_[to_size(slot)].shard; }

  bool expect(int slot, bool is_read, FsdpHook* previous) override {
    rank_->gradients().last_gathered = nullptr;
    if (!std::exchange(members_[to_size(slot)].is_expected, true)) ++expected_;
    if (!is_read || std::exchange(is_read_, true)) return false;
    if (previous != nullptr) static_cast<Unit*>(previous)->next_backward_ = this;
    return true;
  }

  Array restore(int slot, const CallSite& site) override {
    const Member& member = members_[to_size(slot)];
    if (!member.whole || !is_fresh()) gather(site);
    // The first half of the unit's work hides the reduce-scatter before it, and the second the gather after it.
    read_ += autograd::largest_bytes(member.cut.layout);
    if (2 * read_ >= bytes_) prefetch_backward(site);
    return member.whole;
  }

  void arrive(int slot, Array gradient, autograd::Reducer& reducer) override {
    Member& member = members_[to_size(slot)];
    const bool stays = users_ > 0 || (keeps_ && rank_->gradients().accumulating > 0);
    member.gradient = std::move(gradient);
    if (!stays && !is_held_) member.whole = {};
    if (--expected_ > 0) return;
    if (!stays) free_all();
    for (const Part& part : parts_) scatter(part, reducer);
    reset();
  }

  void reset() noexcept override {
    for (Member& member : members_) {
      member.is_expected = false;
      member.gradient = {};
    }
    if (std::exchange(expected_, 0) > 0 && users_ == 0) free_all();
    is_read_ = is_held_ = false;
    read_ = 0;
    next_backward_ = nullptr;
  }

 private:
  struct Member {
    Cut cut;
    Array shard{};
    // The same on every rank, unless they have different parameters.
    Index number = 0;
    // The version of the shard from which `whole` was, or is being, gathered.
    Index version = -1;
    Array whole{};
    Array gradient{};
    int loans = 0;
    bool is_expected = false;
  };

  // Members of one element type and one group of ranks, which share a message. Most units have one part.
  struct Part {
    std::vector<std::size_t> slots;
    AsyncWork flight;
  };

  static void drop_memory(TensorImpl& x) noexcept {
    x.storage = {};
    x.data = nullptr;
    x.views = {};
  }

  bool is_fresh() const {
    bool fresh = true;
    for (const Member& member : members_) fresh = fresh && member.version == member.shard->version;
    return fresh;
  }

  bool is_whole() const {
    bool whole = is_fresh();
    for (const Member& member : members_) whole = whole && member.whole;
    return whole;
  }

  void free_all() noexcept {
    for (Member& member : members_) member.whole = {};
  }

  void prefetch_backward(const CallSite& site) {
    Unit* next = std::exchange(next_backward_, nullptr);
    if (next == nullptr) return;
    autograd::Engine::of(*rank_).reducer().make_room();
    next->start(Overlap::with_compute, site);
  }

  Index width_of(const Part& part) const {
    Index width = 0;
    for (const std::size_t slot : part.slots) width += members_[slot].cut.width();
    return width;
  }

  void start(Overlap overlap, const CallSite& site) {
    if (is_whole() || (is_arriving_ && is_fresh())) return;
    free_all();
    for (Part& part : parts_) {
      part.flight = {};
      const Cut& first = members_[part.slots[0]].cut;
      if (first.ranks == 1) continue;
      const Array own = allocate(*first.mesh, message_layout(first, width_of(part), detail::shard(0)), site);
      OpScope scope(*rank_, Lineage{});
      Digest purpose = 0;
      Index offset = 0;
      for (const std::size_t slot : part.slots) {
        const Member& member = members_[slot];
        const TensorImpl& shard = *member.shard;
        copy(shard, *alias(*own, shard.mesh, shard.layout, shard.box, offset), dense_copy(shard.box.count));
        offset += member.cut.width();
        purpose = mix_index(purpose, member.number);
        scope.add_lineage(shard.lineage);
      }
      const Layout all = message_layout(first, offset, {});
      part.flight = AsyncWork(*own, {*first.mesh, all, nullptr, purpose}, nullptr, overlap, site);
      label(*own, Holding::gathered);
      label(*part.flight.result(), Holding::gathered);
    }
    for (Member& member : members_) member.version = member.shard->version;
    is_arriving_ = true;
  }

  void gather(const CallSite& site) {
    start(Overlap::none, site);
    if (!std::exchange(is_arriving_, false)) return;
    for (Part& part : parts_) {
      const Array all = members_[part.slots[0]].cut.ranks > 1 ? part.flight.wait(site) : Array();
      Index offset = 0;
      for (const std::size_t slot : part.slots) {
        Member& member = members_[slot];
        const Cut& cut = member.cut;
        const Layout whole = replicated_on(cut.layout, bit(cut.axis));
        member.whole =
            all ? allocate(*cut.mesh, whole, site) : alias(*member.shard, *cut.mesh, whole, member.shard->box);
        if (all) cut.unpack(*all, offset, *member.whole);
        label(*member.whole, Holding::gathered);
        offset += cut.width();
      }
    }
  }

  // Gradients that every rank along the axis has in full need only be sliced.
  void scatter(const Part& part, autograd::Reducer& reducer) {
    const CallSite site{"the gradients of fully_shard", where_};
    Index width = 0;
    Index most_bytes = 0;
    bool has_gaps = false;
    for (const std::size_t slot : part.slots) {
      Member& member = members_[slot];
      if (!member.gradient) continue;
      const Cut& cut = member.cut;
      if (cut.ranks > 1 && member.gradient->layout.placement[cut.axis].is_partial()) {
        width += cut.width();
        most_bytes += autograd::largest_bytes(member.gradient->layout);
        has_gaps = has_gaps || !cut.is_even();
      } else {
        const Array whole = std::move(member.gradient);
        const Layout layout = cut.applied_to(whole->layout);
        reducer.receive(*autograd::origin_of(*member.shard), move_to(*whole, {*cut.mesh, layout}, site));
      }
    }
    if (most_bytes == 0) return;

    reducer.make_room();
    const Cut& first = members_[part.slots[0]].cut;
    const Array terms = allocate(*first.mesh, message_layout(first, width, partial(Reduction::sum)), site);
    if (has_gaps) fill_identity(*terms, Reduction::sum);
    Ref<autograd::Portion> portions;
    Index offset = 0;
    for (const std::size_t slot : part.slots) {
      Member& member = members_[slot];
      const Array whole = std::move(member.gradient);
      if (!whole) continue;
      member.cut.pack(*whole, *terms, offset);
      portions =
          Ref<autograd::Portion>(new autograd::Portion(*autograd::origin_of(*member.shard), {}, std::move(portions)));
      portions->offset = std::exchange(offset, offset + member.cut.width());
      portions->layout = member.cut.applied_to(whole->layout);
    }
    reducer.send(terms, message_layout(first, width, detail::shard(0)), std::move(portions), most_bytes, site);
  }

  Ref<Rank> rank_;
  std::size_t listed_;
  std::size_t enclosure_ = SIZE_MAX;
  bool keeps_;
  SourceLocation where_;
  std::vector<Member> members_;
  std::vector<Part> parts_;
  // Of the largest shards.
  Index bytes_ = 0;
  int users_ = 0;
  bool is_arriving_ = false;

  // Learnt from the forward pass before. It is always first used later than this unit, so there are no cycles.
  Ref<Unit> next_forward_;
  Index first_use_ = 0;

  // The state of a backward pass, whose graph keeps the units alive.
  Unit* next_backward_ = nullptr;
  int expected_ = 0;
  Index read_ = 0;
  bool is_read_ = false;
  // Recomputation has opened it, and may again.
  bool is_held_ = false;
};

}  // namespace typeshard::detail::fsdp
