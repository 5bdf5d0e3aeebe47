// Strided copies and fills of device memory, with one launch for all the boxes of an exchange.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "typeshard/backend/cuda/packs.hpp"

namespace typeshard::detail::gpu {

// Calls visit(Word{}) with the unsigned integer type of `size` 1, 2, 4 or 8 bytes.
template <class Visit>
void visit_word(Index size, Visit visit) {
  if (size == 1) visit(std::uint8_t{});
  if (size == 2) visit(std::uint16_t{});
  if (size == 4) visit(std::uint32_t{});
  if (size == 8) visit(std::uint64_t{});
}

// A copy, vectorised to the widest words that its addresses and strides allow.
struct WordCopy {
  Copy loops;
  Index words;
  Index word_size;
  // The adjacent words in each step of the loops.
  Index per_step;
  const std::byte* from;
  std::byte* to;
};

// The widest word of which elements of this size, at these addresses, are made.
inline Index word_in(Index size, const std::byte* from, const std::byte* to) {
  Index word = 16;
  while (size % word != 0 || !is_aligned(from, word) || !is_aligned(to, word)) word /= 2;
  return word;
}

inline WordCopy in_words(Copy loops, Index size, const std::byte* from, std::byte* to) {
  from += loops.offset[0] * size;
  to += loops.offset[1] * size;
  loops.offset[0] = loops.offset[1] = 0;
  const Index per_step = size / word_in(size, from, to);
  size /= per_step;
  for (auto& strides : loops.stride) {
    for (Index& stride : strides) stride *= per_step;
  }
  if (per_step > 1 && loops.dims == max_dims) return {loops, loops.size() * per_step, size, per_step, from, to};
  loops.nest(per_step, {1, 1});
  const int inner = loops.dims - 1;
  for (; size < 16 && has_dense_rows(loops) && is_aligned(from, 2 * size) && is_aligned(to, 2 * size); size *= 2) {
    Index sizes = loops.count[inner];
    for (int d = 0; d < inner; ++d) sizes |= loops.stride[d][0] | loops.stride[d][1];
    if (sizes % 2 != 0) break;
    loops.count[inner] /= 2;
    for (int d = 0; d < inner; ++d) {
      loops.stride[d][0] /= 2;
      loops.stride[d][1] /= 2;
    }
  }
  return {loops, loops.size(), size, 1, from, to};
}

template <class Word>
__device__ __forceinline__ void copy_words(const WordCopy& copy) {
  for (Index i = first_item(); i < copy.words; i += item_step()) {
    const Index step = copy.per_step == 1 ? i : i / copy.per_step;
    const Index word = i - step * copy.per_step;
    const Offsets<2> offsets = locate(copy.loops, copy.loops.dims, step);
    reinterpret_cast<Word*>(copy.to)[offsets.at[1] + word] =
        reinterpret_cast<const Word*>(copy.from)[offsets.at[0] + word];
  }
}

// The list is a kernel parameter, so it needs no upload, and a CUDA graph captures it.
template <int Capacity>
__global__ void copy_kernel(const __grid_constant__ Pack<WordCopy, Capacity> copies) {
  const WordCopy& copy = copies.at[blockIdx.y];
  if (copy.word_size == 16) copy_words<uint4>(copy);
  if (copy.word_size == 8) copy_words<std::uint64_t>(copy);
  if (copy.word_size == 4) copy_words<std::uint32_t>(copy);
  if (copy.word_size == 2) copy_words<std::uint16_t>(copy);
  if (copy.word_size == 1) copy_words<std::uint8_t>(copy);
}

template <int Capacity>
void run_copies(cudaStream_t stream, std::span<const Copy> boxes, Index size, const std::byte* from, std::byte* to) {
  Pack<WordCopy, Capacity> copies{};
  Index longest = 0;
  for (std::size_t i = 0; i < boxes.size(); ++i) {
    copies.at[i] = in_words(boxes[i], size, from, to);
    longest = max(longest, copies.at[i].words);
  }
  const dim3 grid(grid_of(ceil_div(longest, block_threads)), static_cast<unsigned>(boxes.size()));
  run_blocks(stream, copy_kernel<Capacity>, grid, threads_for(longest), copies);
}

// A copy whose source is contiguous along one loop and whose target along another, so that a plain copy would be
// uncoalesced on one side.
struct Transposition {
  static constexpr int side = 64;

  // The other loops, each step of which is one matrix.
  Copy matrices;
  // The shape of one source matrix.
  Index rows, columns;
  Index from_stride, to_stride;
};

// Tiles go through shared memory, so that both reads and writes are coalesced.
template <class Word>
__global__ void transpose_kernel(const __grid_constant__ Transposition t, Index count, const Word* from, Word* to) {
  constexpr int side = Transposition::side;
  constexpr int step = block_threads / side;
  // The padding avoids bank conflicts when reading a column.
  __shared__ Word tile[side][side + (sizeof(Word) == 2 ? 2 : 1)];
  const int across = static_cast<int>(threadIdx.x) % side;
  const int down = static_cast<int>(threadIdx.x) / side;
  const Index per_row = ceil_div(t.columns, side);
  const Index per_matrix = per_row * ceil_div(t.rows, side);
  for (Index block = blockIdx.x; block < count; block += gridDim.x) {
    const Offsets<2> matrix = locate(t.matrices, t.matrices.dims, block / per_matrix);
    const Index top = block % per_matrix / per_row * side;
    const Index left = block % per_row * side;
    const auto rows = static_cast<int>(min(side, t.rows - top));
    const auto columns = static_cast<int>(min(side, t.columns - left));
    const Word* source = from + matrix.at[0] + (top + down) * t.from_stride + left + across;
    Word* target = to + matrix.at[1] + (left + down) * t.to_stride + top + across;
    Word held[side / step];
    TYPESHARD_EACH_LANE
    for (int i = 0; i < side; i += step)
      held[i / step] = i + down < rows && across < columns ? source[i * t.from_stride] : Word{};
    TYPESHARD_EACH_LANE
    for (int i = 0; i < side; i += step) tile[i + down][across] = held[i / step];
    __syncthreads();
    TYPESHARD_EACH_LANE
    for (int i = 0; i < side; i += step) {
      if (i + down < columns && across < rows) target[i * t.to_stride] = tile[across][i + down];
    }
    __syncthreads();
  }
}

// False if the copy is not a transpose, or is too thin for tiles to pay.
inline bool try_transposing(cudaStream_t stream, const Copy& copy, Index size, const std::byte* from, std::byte* to) {
  constexpr Index min_side = 16;
  const int inner = copy.dims - 1;
  int dense = 0;
  while (dense < inner && copy.stride[dense][0] != 1) ++dense;
  if (size == 1 || size > 8 || word_in(size, from, to) != size) return false;
  if (dense >= inner || copy.stride[inner][1] != 1 || min(copy.count[dense], copy.count[inner]) < min_side)
    return false;
  Transposition t{dense_copy(1, copy.offset[0], copy.offset[1]), copy.count[inner], copy.count[dense],
                  copy.stride[inner][0], copy.stride[dense][1]};
  for (int d = 0; d < inner; ++d) {
    if (d != dense) t.matrices.nest(copy.count[d], copy.stride[d]);
  }
  const Index tiles = t.matrices.size() * ceil_div(t.rows, t.side) * ceil_div(t.columns, t.side);
  visit_word(size, [&]<class Word>(Word /*word*/) {
    run_blocks(stream, transpose_kernel<Word>, grid_of(tiles), block_threads, t, tiles,
               reinterpret_cast<const Word*>(from), reinterpret_cast<Word*>(to));
  });
  return true;
}

inline void copy_boxes(cudaStream_t stream, std::span<const Copy> boxes, Index size, const std::byte* from,
                       std::byte* to) {
  // Large kernel parameters slow a launch down, and are limited to 32764 bytes.
  constexpr std::size_t few = 8;
  constexpr std::size_t many = 128;
  if (boxes.empty() || (boxes.size() == 1 && try_transposing(stream, boxes[0], size, from, to))) return;
  if (boxes.size() == 1 && is_one_run(boxes[0])) {
    const Copy& run = boxes[0];
    if (run.size() == 0) return;
    check(cudaMemcpyAsync(to + run.offset[1] * size, from + run.offset[0] * size, to_size(run.size() * size),
                          cudaMemcpyDeviceToDevice, stream),
          "copying on the device");
  } else if (boxes.size() <= few) {
    run_copies<few>(stream, boxes, size, from, to);
  } else {
    for (std::size_t first = 0; first < boxes.size(); first += many) {
      run_copies<many>(stream, boxes.subspan(first, boxes.size() - first < many ? boxes.size() - first : many), size,
                       from, to);
    }
  }
}

template <class Word>
__global__ void fill_kernel(Word* to, Index count, Word value) {
  for (Index i = first_item(); i < count; i += item_step()) to[i] = value;
}

inline void fill_elements(cudaStream_t stream, std::byte* to, Index count, Index size, std::uint64_t pattern) {
  if (count == 0) return;
  if (pattern == 0) return check(cudaMemsetAsync(to, 0, to_size(count * size), stream), "clearing device memory");
  visit_word(size, [&]<class Word>(Word /*word*/) {
    run_items(stream, fill_kernel<Word>, count, reinterpret_cast<Word*>(to), count, static_cast<Word>(pattern));
  });
}

}  // namespace typeshard::detail::gpu
