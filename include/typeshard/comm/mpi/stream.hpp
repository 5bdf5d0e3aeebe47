// The elements that go from one rank to another, as a sequence that can be packed or unpacked a part at a time.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstring>
#include <utility>
#include <vector>

#include "typeshard/backend/cpu/copy.hpp"
#include "typeshard/core/loops.hpp"
#include "typeshard/layout/box.hpp"

namespace typeshard::detail::mpi {

// A range of a copy's elements, counted in the order of its loops, which is the same for sender and receiver.
struct Portion {
  Copy loops;
  Range range;
};

inline Portion all_of(const Copy& loops) { return {loops, {0, loops.size()}}; }

// As `copy_between`, with the loops in the order of a strided source's memory, so that packing it is no transpose.
inline Portion in_source_order(const Box& from, const Box& to, const Strides& source, const Strides* result) {
  const Strides target = result != nullptr ? *result : row_major_strides(to);
  Box boxes[2] = {from, to};
  Strides strides[2];
  for (int d = 0; d < from.dims; ++d) {
    int place = 0;
    for (int e = 0; e < from.dims; ++e) {
      if (source.at[e] > source.at[d] || (source.at[e] == source.at[d] && e < d)) ++place;
    }
    for (int b = 0; b < 2; ++b) {
      boxes[b].offset[place] = (b == 0 ? from : to).offset[d];
      boxes[b].extent[place] = (b == 0 ? from : to).extent[d];
      strides[b].at[place] = (b == 0 ? source : target).at[d];
    }
  }
  return all_of(copy_between(boxes[0], boxes[1], &strides[0], &strides[1]));
}

// Whether a portion is addressed by its copy's source offsets or by its result offsets.
enum class Side : bool { source, result };

// Calls visit(part) on the few smaller copies that make up a portion, in order.
template <std::invocable<const Copy&> Visit>
void for_each_part(const Copy& copy, Range range, Visit visit) {
  if (range.extent == copy.size()) return visit(copy);
  while (range.extent > 0) {
    Copy part = copy;
    Index inner = copy.size();
    Index rest = range.offset;
    Index steps = 0;
    // Takes whole steps of the outermost loop at which the range starts on one.
    for (int d = 0; steps == 0; ++d) {
      inner /= copy.count[d];
      const Index step = rest / inner;
      rest %= inner;
      for (int b = 0; b < 2; ++b) part.offset[b] += step * copy.stride[d][b];
      steps = rest == 0 ? min(range.extent / inner, copy.count[d] - step) : 0;
      part.count[d] = max(steps, 1);
    }
    visit(part);
    range = {range.offset + steps * inner, range.extent - steps * inner};
  }
}

// A result that exceeds the cache is written with non-temporal stores, if its rows are long enough.
inline void copy_to_result(const Copy& copy, Index size, const std::byte* from, std::byte* to, bool is_large) {
  if (!is_large || !has_dense_rows(copy) || copy.count[copy.dims - 1] * size < 512) {
    return cpu::copy_on_team(copy, size, from, to);
  }
  cpu::in_parallel(copy.size(), cpu::grain_for(size), [&](Index begin, Index end) {
    for_each_run(copy, begin, end, [&](Index source, Index target, Index count) {
      cpu::copy_non_temporal(from + source * size, to + target * size, count * size);
    });
    cpu::fence_non_temporal_stores();
  });
}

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

  // Whether the elements lie in our buffer in runs of at least this many bytes, as far as the first portion tells.
  bool has_runs_of(Index bytes, Index size) const {
    if (next_ == entries_.size()) return false;
    const Copy& copy = entries_[next_].portion.loops;
    const bool is_dense = copy.dims > 0 && copy.stride[copy.dims - 1][static_cast<int>(entries_[next_].side)] == 1;
    return (is_dense ? copy.count[copy.dims - 1] : 1) * size >= bytes;
  }

  // Advances by at most `most` elements, and returns how many. Calls visit(offset in the buffer, elements that this
  // call has visited so far, count) on each contiguous run.
  template <std::invocable<Index, Index, Index> Visit>
  Index for_each_run(Index most, Visit visit) {
    return advance(most, [&](const Entry& entry, Range range, Index done) {
      detail::for_each_run(entry.portion.loops, range.offset, range.offset + range.extent,
                           [&](Index from, Index to, Index count) {
                             visit(entry.side == Side::source ? from : to, std::exchange(done, done + count), count);
                           });
    });
  }

  // These two move at most `room` bytes, and return how many.
  Index pack(Index room, Index size, const std::byte* buffer, std::byte* dense) {
    return left_ == 0 ? 0 : move(room, size, buffer, dense, true);
  }

  Index unpack(Index room, Index size, const std::byte* dense, std::byte* buffer) {
    return left_ == 0 ? 0 : move(room, size, dense, buffer, false);
  }

  // Copies all that is left straight from the sender's buffer, which is its source or its result, as `side` says.
  [[gnu::noinline]] void pull(Index size, const std::byte* theirs, Side side, std::byte* result, bool is_large) {
    advance(left_, [&](const Entry& entry, Range range, Index /*done*/) {
      for_each_part(entry.portion.loops, range, [&](const Copy& part) {
        copy_to_result(side == Side::source ? part : with_source(part, 1), size, theirs, result, is_large);
      });
    });
  }

 private:
  struct Entry {
    Portion portion;
    Side side;
  };

  // With the source addressed as buffer number `side` is.
  static Copy with_source(Copy copy, int side) {
    copy.offset[0] = copy.offset[side];
    for (int d = 0; d < copy.dims; ++d) copy.stride[d][0] = copy.stride[d][side];
    return copy;
  }

  // Calls visit(entry, range of it, elements before that in this call).
  template <std::invocable<const Entry&, Range, Index> Visit>
  Index advance(Index most, Visit visit) {
    const Index total = min(most, left_);
    for (Index done = 0; done < total;) {
      Entry& entry = entries_[next_];
      Range& range = entry.portion.range;
      const Index taken = min(range.extent, total - done);
      visit(entry, Range{range.offset, taken}, done);
      done += taken;
      range = {range.offset + taken, range.extent - taken};
      if (range.extent == 0) ++next_;
    }
    left_ -= total;
    return total;
  }

  // Only results are unpacked into.
  [[gnu::noinline]] Index move(Index room, Index size, const std::byte* from, std::byte* to, bool packs) {
    if (size > room) return move_part_of_element(room, size, from, to, packs);
    return size * advance(left_ * size <= room ? left_ : room / size, [&](const Entry& entry, Range range, Index done) {
             const Copy& loops = entry.portion.loops;
             const int side = static_cast<int>(entry.side);
             if (is_one_run(loops)) {
               const Index at = loops.offset[side] + range.offset;
               return cpu::copy_on_team(from + (packs ? at : done) * size, to + (packs ? done : at) * size,
                                        range.extent * size);
             }
             for_each_part(loops, range, [&](const Copy& part) {
               const Copy packing =
                   packs ? with_dense_side(with_source(part, side), 1, done) : with_dense_side(part, 0, done);
               cpu::copy_on_team(packing, size, from, to);
               done += part.size();
             });
           });
  }

  // The element counts as left until its last byte has gone.
  TYPESHARD_COLD Index move_part_of_element(Index room, Index size, const std::byte* from, std::byte* to, bool packs) {
    if (bytes_done_ == 0) {
      for_each_run(1, [&](Index at, Index /*done*/, Index /*count*/) { large_element_ = at; });
      ++left_;
    }
    const Index at = large_element_ * size + bytes_done_;
    const Index bytes = min(room, size - bytes_done_);
    std::memcpy(to + (packs ? 0 : at), from + (packs ? at : 0), to_size(bytes));
    bytes_done_ = (bytes_done_ + bytes) % size;
    if (bytes_done_ == 0) --left_;
    return bytes;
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
  // The transfer's member for each group rank. Set where a source may be strided.
  const std::vector<std::size_t>* members = nullptr;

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
