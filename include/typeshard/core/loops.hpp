// Nested strided loops over several buffers at once.
#pragma once

#include "typeshard/core/index.hpp"

namespace typeshard::detail {

// Offsets and strides count elements.
template <int Buffers>
struct Loops {
  int dims = 0;
  Index count[max_dims] = {};
  Index stride[max_dims][to_size(Buffers)] = {};
  Index offset[to_size(Buffers)] = {};

  // Adds a loop inside the others, merged with its parent where every buffer allows.
  constexpr void nest(Index n, const Index (&strides)[to_size(Buffers)]) {
    if (n == 1) return;
    bool merges = dims > 0;
    for (int b = 0; merges && b < Buffers; ++b) merges = stride[dims - 1][b] == n * strides[b];
    if (merges) {
      count[dims - 1] *= n;
    } else {
      count[dims++] = n;
    }
    for (int b = 0; b < Buffers; ++b) stride[dims - 1][b] = strides[b];
  }

  constexpr Index size() const {
    Index total = 1;
    for (int d = 0; d < dims; ++d) total *= count[d];
    return total;
  }
};

// Steps through the outermost `outer` loops, none of them empty, from iteration `first`.
template <int Buffers>
class Cursor {
 public:
  Cursor(const Loops<Buffers>& loops, int outer, Index first = 0) : loops_(loops), outer_(outer) {
    for (int b = 0; b < Buffers; ++b) offset_[b] = loops.offset[b];
    for (int d = outer - 1; d >= 0 && first > 0; --d) {
      move(d, first % loops.count[d]);
      first /= loops.count[d];
    }
  }

  Index operator[](int buffer) const { return offset_[buffer]; }

  // False once the loops are finished.
  bool next() {
    for (int d = outer_ - 1; d >= 0; --d) {
      if (position_[d] + 1 < loops_.count[d]) {
        move(d, 1);
        return true;
      }
      move(d, -position_[d]);
    }
    return false;
  }

 private:
  void move(int d, Index steps) {
    position_[d] += steps;
    for (int b = 0; b < Buffers; ++b) offset_[b] += steps * loops_.stride[d][b];
  }

  const Loops<Buffers>& loops_;
  int outer_;
  Index position_[max_dims] = {};
  Index offset_[to_size(Buffers)] = {};
};

// One loop over dense buffers. Zeroing a whole `Loops` would take longer than a small kernel.
struct DenseLoop {
  Index count;

  template <int Buffers>
  constexpr operator Loops<Buffers>() const {
    Loops<Buffers> loops{1, {count}};
    for (Index& stride : loops.stride[0]) stride = 1;
    return loops;
  }
};

// Buffer 0 is read and buffer 1 is written.
using Copy = Loops<2>;

constexpr Copy dense_copy(Index count, Index from = 0, Index to = 0) {
  Copy copy;
  copy.nest(count, {1, 1});
  copy.offset[0] = from;
  copy.offset[1] = to;
  return copy;
}

constexpr Copy strided_rows(Index rows, Index length, Index from_stride, Index to_stride) {
  if (rows == 0 || length == 0) return dense_copy(0);
  Copy loops;
  loops.nest(rows, {from_stride, to_stride});
  loops.nest(length, {1, 1});
  return loops;
}

constexpr bool has_dense_rows(const Copy& copy) {
  return copy.dims > 0 && copy.stride[copy.dims - 1][0] == 1 && copy.stride[copy.dims - 1][1] == 1;
}

constexpr bool is_one_run(const Copy& copy) { return copy.dims == 0 || (copy.dims == 1 && has_dense_rows(copy)); }

// The same elements, of which buffer number `side` holds only these, in order, from `offset` on.
constexpr Copy with_dense_side(const Copy& copy, int side, Index offset = 0) {
  Copy result = dense_copy(1, side == 0 ? offset : copy.offset[0], side == 0 ? copy.offset[1] : offset);
  Index inner = copy.size();
  for (int d = 0; d < copy.dims; ++d) {
    inner /= max(copy.count[d], 1);
    result.nest(copy.count[d], {side == 0 ? inner : copy.stride[d][0], side == 0 ? copy.stride[d][1] : inner});
  }
  return result;
}

// Calls visit(from, to, count) on the contiguous runs that make up elements [begin, end) of a copy.
template <class Visit>
  requires requires(Visit visit, Index i) { visit(i, i, i); }
void for_each_run(const Copy& copy, Index begin, Index end, Visit visit) {
  if (begin >= end) return;
  const bool dense = has_dense_rows(copy);
  const Index run = dense ? copy.count[copy.dims - 1] : 1;
  const Index first = begin < run ? 0 : begin / run;
  Cursor<2> at(copy, copy.dims - (dense ? 1 : 0), first);
  for (Index skip = begin - first * run; begin < end; skip = 0, at.next()) {
    const Index count = min(run - skip, end - begin);
    visit(at[0] + skip, at[1] + skip, count);
    begin += count;
  }
}

}  // namespace typeshard::detail
