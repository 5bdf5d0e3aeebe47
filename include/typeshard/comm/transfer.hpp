// One step of a redistribution: its members, and the box that each holds and needs.
#pragma once

#include <concepts>
#include <cstddef>
#include <string>
#include <utility>
#include <vector>

#include "typeshard/core/fixed_array.hpp"
#include "typeshard/core/hash.hpp"
#include "typeshard/core/ref.hpp"
#include "typeshard/layout/box.hpp"
#include "typeshard/layout/describe.hpp"
#include "typeshard/sharding/redistribution.hpp"

namespace typeshard::detail {

struct Member {
  int rank = 0;  // global
  Box held;
  Box needed;
  // From this member's source into our result.
  Copy incoming;
  // In a ragged transfer: the range of our source that this member receives. With `Messages`, only its extent.
  Range sent{};
};

// Computes any member of one transfer on demand. Thread-safe.
struct MemberSource : Erased {
  virtual int rank(std::size_t i) const = 0;
  virtual Member member(std::size_t i) const = 0;
};

// A Member takes 400 bytes, and every rank has its own list. This limit keeps the lists of one transfer, over all the
// threads of a launch, to a few MB, or a few KB a rank.
constexpr bool is_worth_storing(Index members, Index launch_ranks) {
  return members <= 8 || members * launch_ranks <= Index{128} * 128;
}

// A transfer's members: stored if they are few, and computed on demand if they are many.
class Members {
 public:
  struct End {};

  // A reference from `*` is valid until `++`. For this rank's own member, it is the same object as `stored` returns.
  class Iterator {
   public:
    explicit Iterator(const Members& all) : all_(&all) {}

    const Member& operator*() { return all_->is_stored(i_) ? all_->stored(i_) : (computed_ = (*all_)[i_]); }
    void operator++() { ++i_; }
    bool operator!=(End /*end*/) const { return i_ < all_->size(); }

   private:
    const Members* all_;
    std::size_t i_ = 0;
    Member computed_;
  };

  Members() = default;
  Members(std::vector<Member> all) : stored_(std::move(all)), size_(stored_.size()) {}

  // Takes ownership of `source`. Member `self` is always stored.
  TYPESHARD_COLD Members(MemberSource* source, std::size_t size, std::size_t self, bool stores_all)
      : source_(source), stored_(1), size_(size), self_(self) {
    if (stores_all) {
      store_all();
    } else {
      stored_[0] = source->member(self);
    }
  }

  std::size_t size() const { return size_; }
  bool is_computed() const { return static_cast<bool>(source_); }

  int rank(std::size_t i) const { return source_ ? source().rank(i) : stored_[i].rank; }
  Member operator[](std::size_t i) const { return source_ ? source().member(i) : stored_[i]; }
  // `i` must be this rank's index if the members are computed.
  const Member& stored(std::size_t i) const { return stored_[source_ ? 0 : i]; }

  // Unlike `[]`, does not copy a stored member, which would slow a small collective.
  template <std::invocable<const Member&> Visit>
  void visit(std::size_t i, Visit function) const {
    if (is_stored(i)) return function(stored(i));
    function(source().member(i));
  }

  Iterator begin() const { return Iterator(*this); }
  End end() const { return {}; }

  // For code that reads every member many times.
  operator std::vector<Member>() const { return std::move(Members(*this).store_all()); }

 private:
  const MemberSource& source() const { return static_cast<const MemberSource&>(*source_); }
  bool is_stored(std::size_t i) const { return !source_ || i == self_; }

  TYPESHARD_COLD std::vector<Member>& store_all() {
    if (!source_) return stored_;
    stored_ = std::vector<Member>(size_);
    for (std::size_t i = 0; i < size_; ++i) stored_[i] = source().member(i);
    source_ = {};
    return stored_;
  }

  Ref<Erased> source_;
  std::vector<Member> stored_;
  std::size_t size_ = 0;
  std::size_t self_ = 0;
};

// The point-to-point messages of a neighbour exchange, as in MPI_Neighbor_alltoallw. Both lists are sorted by member,
// and two ranks list the messages that pass between them in the same order.
struct Messages : Erased {
  struct Message {
    std::size_t member;
    // From the sender's source into the receiver's result.
    Copy copy;
  };

  Messages(std::size_t sent, std::size_t received) : sends(sent), receives(received) {}

  FixedArray<Message> sends;
  // With those from this rank itself, which `sends` leaves out.
  FixedArray<Message> receives;
  // At least the most elements that any rank sends to another, and the same on all.
  Index longest = 0;
  // What the ranks must agree on besides the tensor, for error messages.
  std::string arguments;
};

// One step of a plan, as one rank sees it. Every member gets what it needs of what each member holds: copied, or
// combined in member order if the kind reduces.
struct Transfer {
  Collective kind = Collective::none;
  Index element_size = 0;
  Members members;
  int self = 0;
  // Equal on ranks that list the same members, in the same order.
  Digest group = 0;
  // Equal on ranks that describe the same transfer.
  Digest signature = 0;

  // The whole redistribution that this is a step of, for error messages.
  Mask axes = 0;
  Layout from{};
  Layout to{};
  AxisNames from_names{};
  AxisNames to_names{};

  // The rank order and the digest of `from`'s mesh, which locate the other groups of this step.
  const std::vector<int>* order = nullptr;
  Digest mesh = 0;

  // Set for an all-to-all with data-dependent counts: the most elements that any member sends to another. In that case
  // only the counts of our own boxes are valid, and no plan is worth caching.
  Index longest_run = dyn;

  // If set, these say what moves, and of the members' boxes and copies only the counts are valid. Source and result may
  // then be one buffer. On the host, the members are only this rank and its neighbours, so each has a list of its own.
  Ref<Erased> message_list{};

  // A chunk of a collective, other than its first.
  bool continues = false;

  const Messages* messages() const { return static_cast<const Messages*>(message_list.get()); }
  bool is_ragged() const { return longest_run != dyn; }
  const Member& own() const { return members.stored(to_size(self)); }
  // The key under which a transport caches its plan.
  Digest cache_key() const { return mix_index(mix(signature, group), static_cast<Index>(kind)); }
};

// The bytes that come from other ranks, as `Traffic` counts them.
inline Index bytes_received_by(const Transfer& transfer) {
  Index elements = 0;
  if (reduces(transfer.kind)) {
    const auto members = static_cast<Index>(transfer.members.size());
    elements = elements_reduced(transfer.kind, transfer.own().needed.count, members, transfer.self);
  } else {
    for (const Member& member : transfer.members) elements += &member == &transfer.own() ? 0 : member.incoming.size();
  }
  return elements * transfer.element_size;
}

// An upper bound on the elements that any member needs from any other.
inline Index largest_overlap(const Transfer& transfer) {
  if (transfer.is_ragged()) return transfer.longest_run;
  Box held;
  Box needed;
  for (const Member& member : transfer.members) {
    for (int d = 0; d < max_dims; ++d) {
      held.extent[d] = max(held.extent[d], member.held.extent[d]);
      needed.extent[d] = max(needed.extent[d], member.needed.extent[d]);
    }
  }
  Index count = 1;
  for (int d = 0; d < transfer.own().held.dims; ++d) count *= min(held.extent[d], needed.extent[d]);
  return count;
}

}  // namespace typeshard::detail
