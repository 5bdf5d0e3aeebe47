// How the GPU's attention cuts its work into tiles, and the buffers that those take. Dry runs read it too, so it needs
// no CUDA.
#pragma once

#include <cstddef>

#include "typeshard/attention/arguments.hpp"
#include "typeshard/backend/cuda/workspace.hpp"
#include "typeshard/ops/softmax.hpp"

namespace typeshard::detail::gpu::attention {

inline constexpr int split_keys = 128;

// A few queries leave tensor cores nothing to do, and packing the keys for them would cost more than attending. They
// take the keys `split_keys` at a time, as do sequences whose lengths only the device knows.
inline AttentionPass forward_pass(const AttentionSizes& n) {
  return n.rows() <= 16 || n.mask.query_stride != 0 ? AttentionPass::decode : AttentionPass::forward;
}

// Operands are padded to what tensor cores take. A tile has about twice as many scores as the queries and keys have
// elements, so memory is linear in the tokens.
struct Tiling {
  static constexpr Index unit = 128;

  explicit Tiling(const AttentionSizes& n)
      : matrices(n.batch * n.heads),
        head_dim(padded(n.head_dim)),
        value_dim(padded(n.value_dim)),
        keys(padded(n.keys)) {
    constexpr Index max_scores = Index{1} << 25;
    const Index scores = min(2 * (n.rows() + keys) * max(head_dim, value_dim), max_scores / matrices);
    tile_rows = min(n.rows(), whole_units(scores / min(keys, 2048)));
    tile_keys = min(keys, whole_units(scores / tile_rows));
  }

  static Index padded(Index length) { return max(ceil_div(length, 8), 1) * 8; }
  static Index whole_units(Index most) { return max(most / unit, 1) * unit; }
  Index all_tile_rows() const { return matrices * tile_rows; }

  Index matrices;
  // Padded.
  Index head_dim, value_dim, keys;
  Index tile_rows = 0, tile_keys = 0;
};

// What each split of the keys gives the rows of a tile, as in Flash-Decoding: the softmax's max and sum [splits, rows],
// and the unnormalised output [splits, rows, length].
template <Floating V>
struct Splits {
  Index count, length;
  Exponentials<V>* stats;
  V* sums;
};

// A value for each score of a tile: as a GEMM's result, and as the next one's operand.
template <Floating T>
struct TileBuffer {
  Wide<T>* wide;
  T* narrow;
};

// Operands are packed head by head. With a null `memory`, only the sizes are of use.
template <Floating T>
struct Buffers : Tiling {
  using V = Wide<T>;

  Buffers(const AttentionSizes& n, AttentionPass pass, std::byte* memory = nullptr)
      : Tiling(n), workspace(memory, room_for(1)) {
    if (pass == AttentionPass::decode) {
      take_splits(ceil_div(n.keys, split_keys), matrices * n.rows(), n.value_dim);
      return;
    }
    q = workspace.take<T>(all_tile_rows() * head_dim);
    k = workspace.take<T>(matrices * keys * head_dim);
    v = workspace.take<T>(matrices * keys * value_dim);
    scores = take_scores();
    if (pass == AttentionPass::forward) {
      take_splits(ceil_div(keys, tile_keys), all_tile_rows(), value_dim);
    } else {
      d_out = workspace.take<T>(all_tile_rows() * value_dim);
      d_scores = take_scores();
      partial = workspace.take<V>(matrices * max(tile_rows, tile_keys) * max(head_dim, value_dim));
    }
  }

  WorkspaceAllocator workspace;
  T *q = nullptr, *k = nullptr, *v = nullptr, *d_out = nullptr;
  TileBuffer<T> scores{}, d_scores{};
  Splits<V> splits{};
  // One tile's contribution to dq, dk or dv.
  V* partial = nullptr;

 private:
  void take_splits(Index count, Index rows, Index length) {
    auto* stats = workspace.take<Exponentials<V>>(count * rows);
    splits = Splits<V>{count, length, stats, workspace.take<V>(count * rows * length)};
  }

  TileBuffer<T> take_scores() {
    V* wide = workspace.take<V>(all_tile_rows() * tile_keys);
    return TileBuffer<T>{wide, Half<T> ? workspace.take<T>(all_tile_rows() * tile_keys) : reinterpret_cast<T*>(wide)};
  }
};

}  // namespace typeshard::detail::gpu::attention
