// The members of a transfer, which are stored if they are few and computed on demand if they are many.
#pragma once

#include <concepts>
#include <cstddef>
#include <utility>
#include <vector>

#include "typeshard/core/ref.hpp"
#include "typeshard/layout/box.hpp"

namespace typeshard::detail {

struct Member {
  int rank = 0;  // in the launch
  Box held;
  Box needed;
  // From this member's source into our result.
  Copy incoming;
  // In a ragged transfer: the part of our source that this member gets.
  Range sent{};
};

// Works out any member of one transfer. Several threads may ask.
struct MemberSource : Erased {
  virtual int rank(std::size_t i) const = 0;
  virtual Member member(std::size_t i) const = 0;
};

// A member takes 400 bytes, and every rank has its own list. This keeps the lists of one transfer, on all the threads
// of a launch, to a few MB or a few KB a rank.
constexpr bool is_worth_storing(Index members, Index launch_ranks) {
  return members <= 8 || members * launch_ranks <= Index{128} * 128;
}

class Members {
 public:
  struct End {};

  // The reference that it gives lasts until it moves on. That to our own member is the one that `stored` gives.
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

  // Takes over `source`. Member `self` is stored in any case.
  TYPESHARD_COLD Members(MemberSource* source, std::size_t size, std::size_t self, bool stores_all)
      : source_(source), stored_(1), size_(size), self_(self) {
    if (stores_all) {
      store_all();
    } else {
      stored_[0] = source->member(self);
    }
  }

  std::size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  bool is_computed() const { return static_cast<bool>(source_); }

  int rank(std::size_t i) const { return source_ ? source().rank(i) : stored_[i].rank; }
  Member operator[](std::size_t i) const { return source_ ? source().member(i) : stored_[i]; }
  // Our own, or any if none is computed.
  const Member& stored(std::size_t i) const { return stored_[source_ ? 0 : i]; }

  // Unlike `[]`, this copies no stored member, which a small collective would notice.
  template <std::invocable<const Member&> Visit>
  void visit(std::size_t i, Visit function) const {
    if (is_stored(i)) return function(stored(i));
    function(source().member(i));
  }

  Iterator begin() const { return Iterator(*this); }
  End end() const { return {}; }

  // For code that reads every member many times.
  operator std::vector<Member>() const { return std::move(Members(*this).store_all()); }

  // For building a list by hand.
  Member& operator[](std::size_t i) { return store_all()[i]; }
  Member* begin() { return store_all().data(); }
  Member* end() { return store_all().data() + size_; }
  void push_back(const Member& member) {
    store_all().push_back(member);
    ++size_;
  }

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

}  // namespace typeshard::detail
