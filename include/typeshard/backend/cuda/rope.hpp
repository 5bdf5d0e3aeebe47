// The GPU's kernels for rotary position embeddings.
#pragma once

#include <cmath>

#include "typeshard/attention/arguments.hpp"
#include "typeshard/backend/cuda/packs.hpp"
#include "typeshard/backend/cuda/queue.hpp"

namespace typeshard::detail::gpu {

// Those of pairs [first, first + count). As a kernel's argument they need no copy from the host, which a graph refuses.
struct Frequencies {
  static constexpr int most = 128;

  Index first, count;
  float at[most];
};

template <Integer Id>
__global__ void rope_table_kernel(Index tokens, Index head_dim, RopePairs pairs,
                                  const __grid_constant__ Frequencies frequencies, float amplitude, float* table,
                                  const Id* positions) {
  for (Index item = first_item(); item < tokens * frequencies.count; item += item_step()) {
    const Index token = item / frequencies.count;
    const Index i = item % frequencies.count;
    const float angle = static_cast<float>(positions[token]) * frequencies.at[i];
    set_rotation(table + token * 2 * head_dim, head_dim, rope_pair(pairs, frequencies.first + i, head_dim),
                 std::cos(angle) * amplitude, std::sin(angle) * amplitude);
  }
}

// A block takes a token, and a thread a pair.
template <Floating T>
__global__ void rope_kernel(Turn turn, T* out, const T* x) {
  const HeadCounts& n = turn.counts;
  const auto pairs = static_cast<unsigned>(n.length / 2);
  for (Index token = blockIdx.x; token < n.batch * n.tokens; token += gridDim.x) {
    const float* row = turn.table + token % n.tokens * 2 * n.length;
    for (Index item = threadIdx.x; item < n.heads * pairs; item += blockDim.x) {
      const RopePair pair = rope_pair(turn.pairs, item % pairs, n.length);
      const Index head = (token * n.heads + item / pairs) * n.length;
      const Wide<T> cosine = row[pair.first];
      const Wide<T> sine = row[n.length + pair.second] * turn.direction;
      const Wide<T> first = widen(x[head + pair.first]);
      const Wide<T> second = widen(x[head + pair.second]);
      out[head + pair.first] = narrow<T>(first * cosine - second * sine);
      out[head + pair.second] = narrow<T>(second * cosine + first * sine);
    }
  }
}

struct RopeKernels {
  // The frequencies are on the host.
  template <Integer Id>
  static void tabulate(Queue& queue, Index tokens, Index head_dim, RopePairs pairs, const float* frequencies,
                       float amplitude, float* table, const Id* positions) {
    for (Index first = 0; first < head_dim / 2; first += Frequencies::most) {
      Frequencies some{first, min(Frequencies::most, head_dim / 2 - first), {}};
      for (Index i = 0; i < some.count; ++i) some.at[i] = frequencies[first + i];
      run_items(stream_of(queue), rope_table_kernel<Id>, tokens * some.count, tokens, head_dim, pairs, some, amplitude,
                table, positions);
    }
  }

  // x is [batch, tokens, heads, length], and not empty.
  template <Floating T>
  static void rotate(Queue& queue, const Turn& turn, T* out, const T* x) {
    const HeadCounts& n = turn.counts;
    run_blocks(stream_of(queue), rope_kernel<T>, grid_of(n.batch * n.tokens), threads_for(n.heads * n.length / 2), turn,
               out, x);
  }
};

}  // namespace typeshard::detail::gpu
