// The GPU's kernels for `top_k`. They use no atomics, so results repeat.
#pragma once

#include "typeshard/backend/cuda/kernels.hpp"
#include "typeshard/ops/top_k.hpp"

namespace typeshard::detail {
namespace gpu {

struct Better {
  template <class V>
  __device__ __forceinline__ Candidate<V> operator()(const Candidate<V>& a, const Candidate<V>& b) const {
    return b.beats(a) ? b : a;
  }
};

// The best of this thread's share of a row that comes after `last`, which is a filler at first.
template <int Threads, Element T>
__device__ __forceinline__ Candidate<Wide<T>> best_after(RowReader<Threads, T>& row, Index offset,
                                                         const Candidate<Wide<T>>& last) {
  using V = Wide<T>;
  Candidate<V> best{V{}, -1};
  const auto consider = [&](Index at, int left, const Pack<V, lanes_for<T>>& pack) {
    // Indices rise, so a tie never wins; that settles most packs with one comparison for each value.
    bool may_win = best.index < 0;
    TYPESHARD_EACH_LANE
    for (int lane = 0; lane < lanes_for<T>; ++lane) may_win |= !(pack.at[lane] <= best.value);
    if (!may_win) return;
    TYPESHARD_EACH_LANE
    for (int lane = 0; lane < lanes_for<T>; ++lane) {
      const Candidate<V> candidate{pack.at[lane], offset + at + lane};
      const bool is_better = best.index < 0 || (!(candidate.value <= best.value) && best.value == best.value);
      if (is_better && lane < left && (last.index < 0 || last.beats(candidate))) best = candidate;
    }
  };
  row.each_tile([&] { row.each_pack(consider); });
  return best;
}

// Leaves [chunks, rows, k]: the best of each run of each row, in order. Each thread offers the best of its share, and
// only the one that wins a round looks through its share again.
template <int Threads, Element T>
__global__ void best_of_rows_kernel(Rows rows, Index chunks, Index k, Candidate<Wide<T>>* out, const T* x) {
  const Index run = run_of(rows.length, chunks);
  for (Index block = blockIdx.x; block < chunks * rows.count; block += gridDim.x) {
    const Index first = min(block / rows.count * run, rows.length);
    RowReader<Threads, T> reader(x + block % rows.count * rows.length + first, min(run, rows.length - first));
    Candidate<Wide<T>> offer{{}, -1};
    Candidate<Wide<T>> winner = offer;
    for (Index place = 0; place < k; ++place) {
      if (place == 0 || (winner.index >= 0 && winner.index == offer.index)) {
        offer = best_after(reader, rows.offset + first, winner);
      }
      winner = across_block<Threads>(offer, Better{});
      if (threadIdx.x == 0) out[block * k + place] = winner;
    }
  }
}

// Each part is in order, so a thread finds its candidate's place by bisecting the others. A row has k that are real.
// The winners go to `candidates`, unless that is null.
template <Element T>
__global__ void best_of_parts_kernel(MergeTopK<T> out, Candidate<Wide<T>>* candidates) {
  const Index rows = out.rows;
  const Index k = out.k;
  for (Index item = first_item(); item < out.parts * rows * k; item += item_step()) {
    const Candidate<Wide<T>> own = out.candidates[item];
    const Index row = item / k % rows;
    Index place = own.index < 0 ? k : 0;
    for (Index part = 0; part < out.parts && place < k; ++part) {
      const Candidate<Wide<T>>* rivals = out.candidates + (part * rows + row) * k;
      Index low = 0;
      for (Index high = k; low < high;) {
        const Index middle = (low + high) / 2;
        if (rivals[middle].beats(own)) {
          low = middle + 1;
        } else {
          high = middle;
        }
      }
      place += low;
    }
    if (place >= k) continue;
    if (candidates != nullptr) {
      candidates[row * k + place] = own;
    } else {
      out.values[row * k + place] = narrow<T>(own.value);
      out.indices[row * k + place] = own.index;
    }
  }
}

}  // namespace gpu

template <Element T>
void launch_kernel(Cuda /*device*/, Queue& queue, const LocalTopK<T>& p) {
  const Rows& rows = p.rows;
  // A few long rows, as when a model picks its next token, are cut up. The workspace holds 2^21 candidates.
  const Index wanted = p.k > 2048 ? 1 : min(32, 1024 / rows.count);
  const Index chunks = max(1, min(wanted, rows.length / max(4096, p.k)));
  auto* found = chunks > 1 ? reinterpret_cast<Candidate<Wide<T>>*>(gpu::device_of(queue).workspace()) : p.out;
  gpu::run_readers<T>(
      gpu::stream_of(queue), [](auto threads) { return gpu::best_of_rows_kernel<decltype(threads)::value, T>; },
      chunks * rows.count, rows.length / chunks, rows, chunks, p.k, found, p.x);
  if (chunks == 1) return;
  gpu::run_items(gpu::stream_of(queue), gpu::best_of_parts_kernel<T>, chunks * rows.count * p.k,
                 MergeTopK<T>{chunks, rows.count, p.k, found, nullptr, nullptr}, p.out);
}

template <Element T>
void launch_kernel(Cuda /*device*/, Queue& queue, const MergeTopK<T>& p) {
  gpu::run_items(gpu::stream_of(queue), gpu::best_of_parts_kernel<T>, p.parts * p.rows * p.k, p,
                 static_cast<Candidate<Wide<T>>*>(nullptr));
}

}  // namespace typeshard::detail
