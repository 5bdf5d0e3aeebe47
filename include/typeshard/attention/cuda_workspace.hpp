// How the GPU's attention cuts its work into tiles, and the buffers that those take. Dry runs read it too, so it needs
// no CUDA.
#pragma once

#include <cstddef>
#include <utility>

#include "typeshard/attention/arguments.hpp"
#include "typeshard/backend/cuda/workspace.hpp"

namespace typeshard::detail::gpu::attention {

inline constexpr int span_keys = 128;

// A few queries leave tensor cores nothing to do, and packing the keys for them would cost more than attending. They
// take the keys `span_keys` at a time.
inline bool has_few_rows(const AttentionSizes& n) { return n.rows() <= 16; }

// Hands out aligned parts of workspace memory; of none, it only counts.
class BumpAllocator {
 public:
  explicit BumpAllocator(std::byte* workspace) : scratch_(workspace) {}

  template <class T>
  T* take(Index count) {
    const Index first = std::exchange(used_, used_ + room_for(count * Index{sizeof(T)}));
    return scratch_ != nullptr ? reinterpret_cast<T*>(scratch_ + first) : nullptr;
  }
  Index bytes() const { return used_; }

 private:
  std::byte* scratch_;
  Index used_ = 0;
};

// Operands are padded to what tensor cores take. A tile has about twice as many scores as the queries and keys have
// elements, so memory is linear in the tokens.
struct Tiling {
  static constexpr Index unit = 128;

  explicit Tiling(const AttentionSizes& n)
      : matrices(n.batch * n.heads),
        head_dim(padded(n.head_dim)),
        value_dim(padded(n.value_dim)),
        keys(padded(n.keys)) {
    constexpr Index most_scores = Index{1} << 25;
    const Index scores = min(2 * (n.rows() + keys) * max(head_dim, value_dim), most_scores / matrices);
    tile_rows = min(n.rows(), whole_units(scores / min(keys, 2048)));
    tile_keys = min(keys, whole_units(scores / tile_rows));
  }

  static Index padded(Index length) { return max(ceil_div(length, 8), 1) * 8; }
  static Index whole_units(Index most) { return max(most / unit, 1) * unit; }
  Index tile_lines() const { return matrices * tile_rows; }

  Index matrices;
  // Padded.
  Index head_dim, value_dim, keys;
  Index tile_rows = 0, tile_keys = 0;
};

// What each of several spans of keys gives the lines of a tile: totals [spans, lines], and weighted sums of values
// [spans, lines, length].
template <Floating V>
struct Spans {
  Index count, length;
  Exponentials<V>* totals;
  V* sums;
};

template <Floating V>
Spans<V> take_spans(BumpAllocator& workspace, Index count, Index lines, Index length) {
  auto* totals = workspace.take<Exponentials<V>>(count * lines);
  return Spans<V>{count, length, totals, workspace.take<V>(count * lines * length)};
}

template <Floating T>
Spans<Wide<T>> take_few_rows_spans(BumpAllocator& workspace, const AttentionSizes& n) {
  return take_spans<Wide<T>>(workspace, ceil_div(n.keys, span_keys), n.batch * n.heads * n.rows(), n.value_dim);
}

// A value for each score of a tile: as a product's result, and as the next one's operand.
template <Floating T>
struct TileBuffer {
  TileBuffer(BumpAllocator& workspace, const Tiling& t) : wide(workspace.take<Wide<T>>(t.tile_lines() * t.tile_keys)) {
    if constexpr (Half<T>) {
      narrow = workspace.take<T>(t.tile_lines() * t.tile_keys);
    } else {
      narrow = wide;
    }
  }

  Wide<T>* wide;
  T* narrow = nullptr;
};

// What the two directions share. Operands are packed head by head.
template <Floating T>
struct BlockBuffers : Tiling {
  BlockBuffers(BumpAllocator& workspace, const AttentionSizes& n)
      : Tiling(n),
        q(workspace.take<T>(tile_lines() * head_dim)),
        k(workspace.take<T>(matrices * keys * head_dim)),
        v(workspace.take<T>(matrices * keys * value_dim)),
        scores(workspace, *this) {}

  T *q, *k, *v;
  TileBuffer<T> scores;
};

template <Floating T>
struct ForwardBuffers : BlockBuffers<T> {
  ForwardBuffers(BumpAllocator& workspace, const AttentionSizes& n)
      : BlockBuffers<T>(workspace, n),
        spans(take_spans<Wide<T>>(workspace, ceil_div(this->keys, this->tile_keys), this->tile_lines(),
                                  this->value_dim)) {}

  Spans<Wide<T>> spans;
};

template <Floating T>
struct BackwardBuffers : BlockBuffers<T> {
  BackwardBuffers(BumpAllocator& workspace, const AttentionSizes& n)
      : BlockBuffers<T>(workspace, n),
        d_out(workspace.take<T>(this->tile_lines() * this->value_dim)),
        d_scores(workspace, *this),
        term(workspace.take<Wide<T>>(this->matrices * max(this->tile_rows, this->tile_keys) *
                                     max(this->head_dim, this->value_dim))) {}

  T* d_out;
  TileBuffer<T> d_scores;
  Wide<T>* term;
};

template <class Buffers>
Index bytes_of(const AttentionSizes& n) {
  BumpAllocator counter(nullptr);
  [[maybe_unused]] const Buffers buffers(counter, n);
  return counter.bytes();
}

template <Floating T>
Index forward_bytes(const AttentionSizes& n) {
  if (!has_few_rows(n)) return bytes_of<ForwardBuffers<T>>(n);
  BumpAllocator counter(nullptr);
  take_few_rows_spans<T>(counter, n);
  return counter.bytes();
}

template <Floating T>
Index backward_bytes(const AttentionSizes& n) {
  return bytes_of<BackwardBuffers<T>>(n);
}

}  // namespace typeshard::detail::gpu::attention
