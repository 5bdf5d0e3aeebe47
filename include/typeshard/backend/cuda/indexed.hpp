// Kernels whose result depends on where an element is in the whole tensor: lookups and random numbers.
#pragma once

#include <cstddef>
#include <cstdint>

#include "typeshard/backend/cuda/queue.hpp"
#include "typeshard/core/kernel_arguments.hpp"
#include "typeshard/core/random.hpp"

namespace typeshard::detail::gpu {

// Rows [first, first + held) of a table.
struct Table {
  const std::byte* data;
  Index row_words, first, held;
};

template <class Word, Integer Id>
__global__ void embed_kernel(Index count, Table table, Word* out, const Id* ids, Alarm alarm) {
  // Ids are checked even where the rows are empty.
  const Index per_id = max(table.row_words, 1);
  for (Index item = first_item(); item < count * per_id; item += item_step()) {
    const auto id = static_cast<Index>(ids[item / per_id]);
    if (id < 0 || id >= alarm.limit) alarm.raise(id);
    if (table.row_words == 0) continue;
    Word word{};
    if (id >= table.first && id < table.first + table.held) {
      word = reinterpret_cast<const Word*>(table.data)[(id - table.first) * per_id + item % per_id];
    }
    out[item] = word;
  }
}

// An index that is known only at run time would move the array out of registers.
template <class V>
__device__ __forceinline__ V pick(const V (&values)[4], Index i) {
  return i < 2 ? (i == 0 ? values[0] : values[1]) : (i == 2 ? values[2] : values[3]);
}

// Where a pack starts in the whole tensor and in our piece.
struct Place {
  Index global, stride, local, left;
};

__device__ __forceinline__ Place place_of(const Copy& positions, const Packs& packs, Index pack, int lanes) {
  const Index row = packs.row_of(pack);
  const Index first = (pack - row * packs.per_row) * lanes;
  const Offsets<2> offsets = locate(positions, packs.outer_dims, row);
  const Index stride = positions.stride[packs.outer_dims][0];
  return {offsets.at[0] + first * stride, stride, offsets.at[1] + first, packs.length - first};
}

template <Floating T>
__global__ void normal_kernel(const __grid_constant__ Copy positions, Packs packs, std::uint64_t key, double stddev,
                              T* out) {
  for (Index pack = first_item(); pack < packs.count; pack += item_step()) {
    const Place place = place_of(positions, packs, pack, 4);
    double values[4] = {};
    for (Index i = 0, block = -1; i < min(4, place.left); ++i) {
      const Index global = place.global + i * place.stride;
      if (global / 4 != block) to_normals(random_words(key, Stream::normal, global / 4), values);
      block = global / 4;
      out[place.local + i] = static_cast<T>(pick(values, global % 4) * stddev);
    }
  }
}

template <Floating T>
__global__ void dropout_kernel(const __grid_constant__ Copy positions, Packs packs, std::uint64_t key, Index threshold,
                               Wide<T> scale, T* out, const T* x) {
  constexpr int w = lanes_for<T, float>;
  for (Index pack = first_item(); pack < packs.count; pack += item_step()) {
    const Place place = place_of(positions, packs, pack, w);
    auto values = load<w>(x + place.local, place.left);
    const auto drop = [&](int lane, Index word) { values.at[lane] = word < threshold ? 0 : values.at[lane] * scale; };
    if (place.stride == 1 && place.global % 4 == 0) {
      TYPESHARD_EACH_LANE
      for (int i = 0; i < w; i += 4) {
        const RandomWords words = random_words(key, Stream::dropout, place.global / 4 + i / 4);
        TYPESHARD_EACH_LANE
        for (int j = 0; j < 4; ++j) drop(i + j, words.word[j]);
      }
    } else {
      RandomWords words{};
      Index block = -1;
      TYPESHARD_EACH_LANE
      for (int i = 0; i < w; ++i) {
        const Index global = place.global + i * place.stride;
        if (global / 4 != block) words = random_words(key, Stream::dropout, global / 4);
        block = global / 4;
        drop(i, pick(words.word, global % 4));
      }
    }
    store(out + place.local, place.left, values);
  }
}

// In `positions`, buffer 0 is the whole tensor and buffer 1 our piece.
struct IndexedKernels {
  // `table` holds rows [first, first + held) of `row_bytes` each. An id of another row gives zeros.
  template <Integer Id>
  static void embed(Queue& queue, Index count, Index row_bytes, Index first, Index held, std::byte* out,
                    const std::byte* table, const Id* ids, const Guard& guard) {
    const auto run = [&]<class Word>(Word* words) {
      const Table rows{table, row_bytes / Index{sizeof(Word)}, first, held};
      run_items(stream_of(queue), embed_kernel<Word, Id>, count * max(rows.row_words, 1), count, rows, words, ids,
                device_of(queue).arm(guard));
    };
    if (row_bytes % 16 == 0 && is_aligned(table, 16) && is_aligned(out, 16)) {
      run(reinterpret_cast<uint4*>(out));
    } else {
      run(reinterpret_cast<std::uint16_t*>(out));
    }
  }

  template <Floating T>
  static void normal(Queue& queue, const Copy& positions, std::uint64_t key, double stddev, T* out) {
    const Packs packs = packs_of(positions, 4);
    run_items(stream_of(queue), normal_kernel<T>, packs.count, positions, packs, key, stddev, out);
  }

  // Drops an element whose random word is under `threshold`, and scales the others.
  template <Floating T>
  static void dropout(Queue& queue, const Copy& positions, std::uint64_t key, Index threshold, Wide<T> scale, T* out,
                      const T* x) {
    const Packs packs = packs_of(positions, lanes_for<T, float>);
    run_items(stream_of(queue), dropout_kernel<T>, packs.count, positions, packs, key, threshold, scale, out, x);
  }
};

}  // namespace typeshard::detail::gpu
