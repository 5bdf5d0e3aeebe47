// How a GPU cuts an MXFP8 product into tiles, and the memory that those take. Dry runs read it too, so it has no CUDA.
#pragma once

#include "typeshard/backend/cuda/workspace.hpp"

namespace typeshard::detail::gpu {

struct BlockTiling {
  // Of a decoded tile, unless its rows are so long that too few would fit.
  static constexpr Index tile_bytes = Index{16} << 20;

  // Of a and of b in a tile.
  Index rows, columns;
  // Offsets in workspace memory, where a's tile comes first.
  Index b, sums, bytes;

  BlockTiling(Index m, Index n, Index blocks)
      : rows(even_split(m, 4 * max_rows(blocks))),
        columns(even_split(n, max_rows(blocks))),
        b(decoded_bytes(rows, blocks)),
        sums(b + decoded_bytes(columns, blocks)),
        bytes(sums + rows * columns * 4) {}

 private:
  static Index decoded_bytes(Index count, Index blocks) { return room_for(count * blocks * 64); }
  static Index max_rows(Index blocks) { return min(2048, max(128, tile_bytes / (blocks * 64) / 128 * 128)); }
  // Equal parts, of whole tiles of cuBLASLt's.
  static Index even_split(Index size, Index limit) {
    return size <= limit ? size : ceil_div(ceil_div(size, ceil_div(size, limit)), 128) * 128;
  }
};

}  // namespace typeshard::detail::gpu
