// Copies of host memory, which if large are split among a rank's threads or use non-temporal stores.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "typeshard/backend/cpu/simd_isa.hpp"
#include "typeshard/backend/cpu/team.hpp"
#include "typeshard/core/loops.hpp"

namespace typeshard::detail::cpu {

// `rows` steps of one loop around `columns` steps of another. Strides count bytes: in the source, and in the target.
struct CopyTile {
  Index rows, columns;
  Index row_stride[2], column_stride[2];
};

// A constant `Size` makes each element one move; 0 stands for any other.
template <Index Size>
void copy_tile(CopyTile tile, Index size, const std::byte* from, std::byte* to) {
  const auto copy_columns = [&](auto columns) {
    for (Index row = 0; row < tile.rows; ++row, from += tile.row_stride[0], to += tile.row_stride[1]) {
      for (Index i = 0; i < columns; ++i) {
        std::memcpy(to + i * tile.column_stride[1], from + i * tile.column_stride[0], to_size(Size != 0 ? Size : size));
      }
    }
  };
  // The two ends of a row's halo, for which a loop would cost more than the copy.
  if (Size >= 4 && tile.columns == 2) return copy_columns(std::integral_constant<Index, 2>{});
  copy_columns(tile.columns);
}

// Runs the innermost loop along the target's memory. If another loop follows the source's, the two go in tiles, so
// that a transpose uses whole cache lines. Rows that are dense on both sides count as elements.
[[gnu::noinline]] inline void copy_strided(Copy copy, Index size, const std::byte* from, std::byte* to) {
  from += copy.offset[0] * size;
  to += copy.offset[1] * size;
  copy.offset[0] = copy.offset[1] = 0;
  // Takes out the loop with the least stride on that side.
  const auto take = [&](int side, Index(&strides)[2]) {
    int least = -1;
    for (int d = 0; d < copy.dims; ++d) {
      if (copy.count[d] > 1 && (least < 0 || copy.stride[d][side] <= copy.stride[least][side])) least = d;
    }
    for (int b = 0; b < 2; ++b) strides[b] = least < 0 ? 0 : copy.stride[least][b] * size;
    return least < 0 ? 1 : std::exchange(copy.count[least], 1);
  };
  CopyTile tile{};
  Index columns = take(1, tile.column_stride);
  const bool has_rows = tile.column_stride[0] == size && tile.column_stride[1] == size;
  const Index run = has_rows ? size * std::exchange(columns, take(1, tile.column_stride)) : size;
  const Index rows = take(0, tile.row_stride);
  const bool transposes = rows > 1 && tile.row_stride[0] < tile.column_stride[0];
  // Few columns, so that the source's lines stay in the cache whatever their stride.
  const Index height = transposes ? 4096 : rows;
  const Index width = transposes ? 8 : columns;
  const auto copy_one = run == 4    ? copy_tile<4>
                        : run == 8  ? copy_tile<8>
                        : run == 16 ? copy_tile<16>
                        : run == 1  ? copy_tile<1>
                        : run == 2  ? copy_tile<2>
                                    : copy_tile<0>;
  Cursor<2> at(copy, copy.dims);
  do {
    for (Index top = 0; top < rows; top += height) {
      for (Index left = 0; left < columns; left += width) {
        tile.rows = min(height, rows - top);
        tile.columns = min(width, columns - left);
        copy_one(tile, run, from + at[0] * size + top * tile.row_stride[0] + left * tile.column_stride[0],
                 to + at[1] * size + top * tile.row_stride[1] + left * tile.column_stride[1]);
      }
    }
  } while (at.next());
}

// `size` is the element size, in bytes.
[[gnu::noinline]] inline void copy_on_host(const Copy& copy, Index size, const std::byte* from, std::byte* to) {
  if (is_one_run(copy)) {
    const Index bytes = copy.dims == 0 ? size : copy.count[0] * size;
    // For sizes between those of the caches, memcpy is faster in chunks than with the method that it would choose.
    const Index most = bytes < Index{8} << 20 ? Index{256} << 10 : bytes;
    for (Index at = 0; at < bytes; at += most) {
      std::memcpy(to + copy.offset[1] * size + at, from + copy.offset[0] * size + at, to_size(min(most, bytes - at)));
    }
    return;
  }
  if (copy.size() > 0) copy_strided(copy, size, from, to);
}

// Copying less takes no longer than handing it to another thread.
inline constexpr Index min_grain_bytes = Index{64} << 10;

// The grain in elements of `size` bytes, without a division.
constexpr Index grain_for(Index size) { return max(min_grain_bytes >> (63 - __builtin_clzll(to_size(size))), 1); }

// Splits the longest loop. If it has 16 steps for each thread, the grain is a multiple of 16, so that a transpose keeps
// its tiles.
TYPESHARD_COLD inline void parallel_copy(const Copy& copy, Index size, const std::byte* from, std::byte* to) {
  int cut = 0;
  for (int d = 1; d < copy.dims && copy.count[cut] < 16 * Index{team_size()}; ++d) {
    if (copy.count[d] > copy.count[cut]) cut = d;
  }
  const Index steps = ceil_div(grain_for(size), copy.size() / copy.count[cut]);
  const Index tile = copy.count[cut] < 16 * Index{team_size()} ? 1 : 16;
  in_parallel(copy.count[cut], ceil_div(steps, tile) * tile, [&](Index begin, Index end) {
    Copy part = copy;
    part.count[cut] = end - begin;
    copy_on_host(part, size, from + begin * copy.stride[cut][0] * size, to + begin * copy.stride[cut][1] * size);
  });
}

inline void copy_on_team(const Copy& copy, Index size, const std::byte* from, std::byte* to) {
  if (current_team != nullptr && copy.size() * size >= 2 * min_grain_bytes) return parallel_copy(copy, size, from, to);
  copy_on_host(copy, size, from, to);
}

inline void copy_on_team(const std::byte* from, std::byte* to, Index bytes) {
  in_parallel(bytes, min_grain_bytes,
              [=](Index begin, Index end) { std::memcpy(to + begin, from + begin, to_size(end - begin)); });
}

// The processor's own prefetcher stops at the end of each page.
inline void prefetch_next_page([[maybe_unused]] const std::byte* from, [[maybe_unused]] Index bytes) {
#ifdef __x86_64__
  for (Index at = 0; at < bytes; at += 64) asm("prefetcht1 {4096(%0)|[%0 + 4096]}" : : "r"(from + at));
#endif
}

#ifdef __x86_64__
// One store for each cache line lets four times as many lines be in flight.
TYPESHARD_AVX512 inline void copy_non_temporal_avx512(const std::byte* from, std::byte* to, Index bytes) {
  using Line = long long __attribute__((vector_size(64)));
  for (Index at = 0; at < bytes; at += 64) {
    Line line;
    std::memcpy(&line, from + at, sizeof line);
    asm volatile("vmovntdq {%1, %0|%0, %1}" : "=m"(*reinterpret_cast<Line*>(to + at)) : "v"(line));
  }
}

inline void copy_non_temporal_sse2(const std::byte* from, std::byte* to, Index bytes) {
  using Quarter = long long __attribute__((vector_size(16)));
  for (Index at = 0; at < bytes; at += 16) {
    Quarter quarter;
    std::memcpy(&quarter, from + at, sizeof quarter);
    asm volatile("movntdq {%1, %0|%0, %1}" : "=m"(*reinterpret_cast<Quarter*>(to + at)) : "x"(quarter));
  }
}
#endif

// For results too large for the cache: whole lines go straight to memory, which saves reading them first.
[[gnu::noinline]] inline void copy_non_temporal(const std::byte* from, std::byte* to, Index bytes) {
  Index done = 0;
#ifdef __x86_64__
  const Index head = min(static_cast<Index>(-reinterpret_cast<std::uintptr_t>(to) % 64), bytes);
  const Index body = (bytes - head) / 64 * 64;
  if (head > 0) std::memcpy(to, from, to_size(head));
  (best_isa() == Isa::avx512 ? copy_non_temporal_avx512 : copy_non_temporal_sse2)(from + head, to + head, body);
  done = head + body;
#endif
  if (done < bytes) std::memcpy(to + done, from + done, to_size(bytes - done));
}

// Other threads see non-temporal stores only after this.
inline void fence_non_temporal_stores() {
#ifdef __x86_64__
  asm volatile("sfence" ::: "memory");
#endif
}

}  // namespace typeshard::detail::cpu
