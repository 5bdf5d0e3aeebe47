// The elements that go from one rank to another, as a sequence that can be packed or unpacked a part at a time.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstring>
#include <vector>

#include "typeshard/backend/cpu/copy.hpp"
#include "typeshard/core/error.hpp"
#include "typeshard/core/loops.hpp"
#include "typeshard/layout/box.hpp"

namespace typeshard::detail::mpi {

// Some of the elements of a copy, counted in row-major order, which is the same for sender and receiver.
struct Portion {
  Copy loops;
  Range range;
};

inline Portion all_of(const Copy& loops) { return {loops, {0, loops.size()}}; }

// Which of a copy's two buffers a stream lies in.
enum class Side : bool { source, result };

class Stream {
 public:
  void clear() {
    legs_.clear();
    next_ = 0;
    left_ = 0;
  }

  void add(const Portion& portion, Side side) {
    if (portion.range.extent == 0) return;
    legs_.push_back({portion, side});
    left_ += portion.range.extent;
  }

  Index left() const { return left_; }

  // Moves on by at most `most` elements, and returns how many. Calls visit(offset in the buffer, elements that this
  // call has visited so far, count) on each contiguous run.
  template <std::invocable<Index, Index, Index> Visit>
  Index advance(Index most, Visit visit) {
    const Index total = min(most, left_);
    for (Index done = 0; done < total;) {
      Leg& leg = legs_[next_];
      Range& range = leg.portion.range;
      const Index taken = min(range.extent, total - done);
      Index visited = done;
      for_each_run(leg.portion.loops, range.offset, range.offset + taken, [&](Index from, Index to, Index count) {
        visit(leg.side == Side::source ? from : to, visited, count);
        visited += count;
      });
      done += taken;
      range = {range.offset + taken, range.extent - taken};
      if (range.extent == 0) ++next_;
    }
    left_ -= total;
    return total;
  }

  [[gnu::noinline]] Index pack(Index most, Index size, const std::byte* buffer, std::byte* dense) {
    return advance(most,
                   [=](Index at, Index done, Index n) { copy_run(dense + done * size, buffer + at * size, n * size); });
  }

  [[gnu::noinline]] Index unpack(Index most, Index size, const std::byte* dense, std::byte* buffer) {
    return advance(most,
                   [=](Index at, Index done, Index n) { copy_run(buffer + at * size, dense + done * size, n * size); });
  }

 private:
  struct Leg {
    Portion portion;
    Side side;
  };

  // A piece one column wide has runs of a single element, and a constant size becomes one move.
  static void copy_run(std::byte* to, const std::byte* from, Index bytes) {
    if (bytes == 4) {
      std::memcpy(to, from, 4);
    } else {
      cpu::copy_on_team(from, to, bytes);
    }
  }

  std::vector<Leg> legs_;
  std::size_t next_ = 0;
  Index left_ = 0;
};

// One step of a collective, by each rank's place among those that take part. Reused, so that it seldom allocates.
struct Routes {
  std::vector<Stream> out;
  std::vector<Stream> in;
  // If set, everyone is sent `common`, and `out` is not read for them.
  bool is_common = false;
  Stream common;

  void reset(std::size_t ranks, bool sends_common) {
    if (out.size() < ranks) grow(ranks);
    for (std::size_t i = 0; i < ranks; ++i) {
      out[i].clear();
      in[i].clear();
    }
    is_common = sends_common;
    common.clear();
  }

 private:
  TYPESHARD_COLD void grow(std::size_t ranks) {
    out.resize(ranks);
    in.resize(ranks);
  }
};

}  // namespace typeshard::detail::mpi
