// Kernels whose result depends on where an element is in the whole tensor: lookups and random numbers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "typeshard/backend/cpu/shares.hpp"
#include "typeshard/core/device.hpp"
#include "typeshard/core/kernel_arguments.hpp"
#include "typeshard/core/random.hpp"

namespace typeshard::detail::cpu {

// A random number takes about as long as streaming 16 elements.
template <class Visit>
void share_runs(const Copy& positions, const Visit& visit) {
  in_parallel(positions.size(), least_share / 16,
              [&](Index begin, Index end) { for_each_run(positions, begin, end, visit); });
}

// In `positions`, buffer 0 is the whole tensor and buffer 1 our piece.
struct IndexedKernels {
  // `table` holds rows [first, first + held) of `row_bytes` each. An id of another row gives zeros.
  template <Integer Id>
  static void embed(Queue& /*queue*/, Index count, Index row_bytes, Index first, Index held, std::byte* out,
                    const std::byte* table, const Id* ids, const Guard& guard) {
    share_rows(count, row_bytes / 4, [&](Index i) {
      const auto id = static_cast<Index>(ids[i]);
      if (id < 0 || id >= guard.limit) guard.raise(guard, id);
      if (row_bytes == 0) return;
      if (id >= first && id < first + held) {
        std::memcpy(out + i * row_bytes, table + (id - first) * row_bytes, to_size(row_bytes));
      } else {
        std::memset(out + i * row_bytes, 0, to_size(row_bytes));
      }
    });
  }

  template <Floating T>
  static void normal(Queue& /*queue*/, const Copy& positions, std::uint64_t key, double stddev, T* out) {
    share_runs(positions, [=](Index global, Index local, Index count) {
      double values[4] = {};
      for (Index i = 0; i < count; ++i) {
        if (i == 0 || (global + i) % 4 == 0) to_normals(random_words(key, Stream::normal, (global + i) / 4), values);
        out[local + i] = static_cast<T>(values[(global + i) % 4] * stddev);
      }
    });
  }

  // Drops an element whose random word is under `threshold`, and scales the others.
  template <Floating T>
  static void dropout(Queue& /*queue*/, const Copy& positions, std::uint64_t key, Index threshold, Wide<T> scale,
                      T* out, const T* x) {
    share_runs(positions, [=](Index global, Index local, Index count) {
      RandomWords words{};
      for (Index i = 0; i < count; ++i) {
        if (i == 0 || (global + i) % 4 == 0) words = random_words(key, Stream::dropout, (global + i) / 4);
        out[local + i] = static_cast<T>(words.word[(global + i) % 4] < threshold ? 0 : x[local + i] * scale);
      }
    });
  }
};

}  // namespace typeshard::detail::cpu
