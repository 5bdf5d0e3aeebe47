// The elements that go from one rank to another, as a sequence that can be packed or unpacked a part at a time.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstring>
#include <vector>

#include "typeshard/backend/cpu/copy.hpp"
#include "typeshard/core/loops.hpp"
#include "typeshard/layout/box.hpp"

namespace typeshard::detail::mpi {

// A range of a copy's elements, counted in row-major order, which is the same for sender and receiver.
struct Portion {
  Copy loops;
  Range range;
};

inline Portion all_of(const Copy& loops) { return {loops, {0, loops.size()}}; }

// Whether a portion is addressed by its copy's source offsets or by its result offsets.
enum class Side : bool { source, result };

class ElementStream {
 public:
  void clear() {
    entries_.clear();
    next_ = 0;
    left_ = bytes_done_ = 0;
  }

  void add(const Portion& portion, Side side) {
    if (portion.range.extent == 0) return;
    entries_.push_back({portion, side});
    left_ += portion.range.extent;
  }

  Index left() const { return left_; }

  // Advances by at most `most` elements, and returns how many. Calls visit(offset in the buffer, elements that this
  // call has visited so far, count) on each contiguous run.
  template <std::invocable<Index, Index, Index> Visit>
  Index advance(Index most, Visit visit) {
    const Index total = min(most, left_);
    for (Index done = 0; done < total;) {
      Entry& entry = entries_[next_];
      Range& range = entry.portion.range;
      const Index taken = min(range.extent, total - done);
      Index visited = done;
      for_each_run(entry.portion.loops, range.offset, range.offset + taken, [&](Index from, Index to, Index count) {
        visit(entry.side == Side::source ? from : to, visited, count);
        visited += count;
      });
      done += taken;
      range = {range.offset + taken, range.extent - taken};
      if (range.extent == 0) ++next_;
    }
    left_ -= total;
    return total;
  }

  // These two move at most `room` bytes, and return how many.
  [[gnu::noinline]] Index pack(Index room, Index size, const std::byte* buffer, std::byte* dense) {
    return advance_bytes(room, size, [=](Index at, Index done, Index n) { copy_run(dense + done, buffer + at, n); });
  }

  [[gnu::noinline]] Index unpack(Index room, Index size, const std::byte* dense, std::byte* buffer) {
    return advance_bytes(room, size, [=](Index at, Index done, Index n) { copy_run(buffer + at, dense + done, n); });
  }

 private:
  struct Entry {
    Portion portion;
    Side side;
  };

  // Like `advance`, in bytes. It takes whole elements, or else a part of one that is larger than `room`.
  template <std::invocable<Index, Index, Index> Visit>
  Index advance_bytes(Index room, Index size, Visit visit) {
    if (size <= room || left_ == 0) {
      return size *
             advance(room / size, [=](Index at, Index done, Index n) { visit(at * size, done * size, n * size); });
    }
    if (bytes_done_ == 0) {
      // The element counts as left until its last byte has gone.
      left_ += advance(1, [&](Index at, Index /*done*/, Index /*count*/) { large_element_ = at; });
    }
    const Index bytes = min(room, size - bytes_done_);
    visit(large_element_ * size + bytes_done_, 0, bytes);
    bytes_done_ = (bytes_done_ + bytes) % size;
    if (bytes_done_ == 0) --left_;
    return bytes;
  }

  // A piece one column wide has runs of a single element, and a constant size becomes one move.
  static void copy_run(std::byte* to, const std::byte* from, Index bytes) {
    if (bytes == 4) {
      std::memcpy(to, from, 4);
    } else {
      cpu::copy_on_team(from, to, bytes);
    }
  }

  std::vector<Entry> entries_;
  std::size_t next_ = 0;
  Index left_ = 0;
  Index large_element_ = 0;
  Index bytes_done_ = 0;
};

// What one step of a collective sends and receives, by group rank. Reused, so that it seldom allocates.
struct Routes {
  std::vector<ElementStream> out;
  std::vector<ElementStream> in;
  // If set, `common` is sent to every peer instead of `out`.
  bool is_common = false;
  ElementStream common;

  void reset(std::size_t ranks, bool sends_common) {
    if (out.size() < ranks) {
      out.resize(ranks);
      in.resize(ranks);
    }
    for (std::size_t i = 0; i < ranks; ++i) {
      out[i].clear();
      in[i].clear();
    }
    is_common = sends_common;
    common.clear();
  }
};

}  // namespace typeshard::detail::mpi
