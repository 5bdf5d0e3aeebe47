// Kernels that reduce a dimension to one value, or to its largest few. None uses atomics, so results repeat.
#pragma once

#include "typeshard/backend/cuda/fold.hpp"
#include "typeshard/backend/cuda/queue.hpp"
#include "typeshard/core/kernel_arguments.hpp"

namespace typeshard::detail::gpu {

// One pass over x [outer, length, inner], which leaves [outer, chunks, inner].
struct Pass {
  Index outer, length, inner, chunks;
};

template <Element V>
__device__ __forceinline__ V divided(V total, [[maybe_unused]] V divisor) {
  if constexpr (Floating<V>) total /= divisor;
  return total;
}

// Runs start at multiples of 16 bytes.
__device__ inline Index run_of(Index length, Index chunks) { return ceil_div(ceil_div(length, chunks), 8) * 8; }

// For an `inner` of 1. A block folds one run of a row.
template <int Threads, Reduction Op, Element Out, Element T>
__global__ void reduce_rows_kernel(Pass pass, Out* out, const T* x, Wide<T> divisor) {
  const Index run = run_of(pass.length, pass.chunks);
  for (Index block = blockIdx.x; block < pass.outer * pass.chunks; block += gridDim.x) {
    const Index first = min(block % pass.chunks * run, pass.length);
    const Wide<T> total =
        fold_row<Threads, Op>(x + block / pass.chunks * pass.length + first, min(run, pass.length - first));
    if (threadIdx.x == 0) out[block] = narrow<Out>(divided(total, divisor));
  }
}

template <Reduction Op, Element V, int W>
__device__ __forceinline__ void fold_lanes(Pack<V, W>& total, const Pack<V, W>& term) {
  TYPESHARD_EACH_LANE
  for (int lane = 0; lane < W; ++lane) total.at[lane] = Fold<Op>{}(total.at[lane], term.at[lane]);
}

// A thread folds a few columns. Chunks interleave, so that neighbouring threads read neighbouring memory.
template <Reduction Op, Element Out, Element T>
__global__ void reduce_columns_kernel(Pass pass, Out* out, const T* x, Wide<T> divisor) {
  constexpr int w = lanes_for<Out, T>;
  // Summing in stretches keeps the error of a long sum small.
  constexpr Index stretch = 64;
  constexpr int depth = 2 * tile_packs / Stored<w, T>::count;
  const Index per_row = ceil_div(pass.inner, w);
  for (Index item = first_item(); item < pass.outer * pass.chunks * per_row; item += item_step()) {
    const Index row = item / per_row;
    const Index column = item % per_row * w;
    const T* top = x + row / pass.chunks * pass.length * pass.inner + column;
    const auto nothing = load<w>(top, 0, identity<Op, T>);
    auto total = nothing;
    for (Index i = row % pass.chunks; i < pass.length;) {
      auto part = nothing;
      for (const Index end = min(i + stretch * pass.chunks, pass.length); i < end; i += depth * pass.chunks) {
        Stored<w, T> held[depth];
        TYPESHARD_EACH_LANE
        for (int p = 0; p < depth; ++p) {
          if (i + p * pass.chunks < end)
            held[p] = read<w>(top + (i + p * pass.chunks) * pass.inner, pass.inner - column);
        }
        TYPESHARD_EACH_LANE
        for (int p = 0; p < depth; ++p) {
          if (i + p * pass.chunks < end) fold_lanes<Op>(part, held[p].widened());
        }
      }
      fold_lanes<Op>(total, part);
    }
    TYPESHARD_EACH_LANE
    for (int lane = 0; lane < w; ++lane) total.at[lane] = divided(total.at[lane], divisor);
    store(out + row * pass.inner + column, pass.inner - column, total);
  }
}

// Few long reductions are cut into enough chunks to fill a GPU. The cut depends on the sizes alone.
inline Pass pass_over(Index outer, Index length, Index inner) {
  const Index wanted = inner == 1 ? 2048 / outer : (Index{1} << 19) / (outer * inner);
  return {outer, length, inner, max(1, min(wanted, length / (inner == 1 ? 8192 : 64)))};
}

template <Reduction Op, Element Out, Element T>
void run_pass(cudaStream_t stream, const Pass& pass, Out* out, const T* x, Wide<T> divisor) {
  const Index rows = pass.outer * pass.chunks;
  if (pass.inner == 1) {
    run_readers<T>(
        stream, [](auto threads) { return reduce_rows_kernel<decltype(threads)::value, Op, Out, T>; }, rows,
        pass.length / pass.chunks, pass, out, x, divisor);
  } else {
    run_items(stream, reduce_columns_kernel<Op, Out, T>, rows * ceil_div(pass.inner, lanes_for<Out, T>), pass, out, x,
              divisor);
  }
}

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

// Where best_of_parts_kernel leaves a winner: in `candidates`, or if that is null, in the other two.
template <Element T>
struct TopKOutput {
  Candidate<Wide<T>>* candidates;
  T* values;
  Index* indices;
};

// Each part is in order, so a thread finds its candidate's place by bisecting the others. A row has k that are real.
template <Element T>
__global__ void best_of_parts_kernel(Index rows, Index k, Parts<Candidate<Wide<T>>> parts, TopKOutput<T> out) {
  for (Index item = first_item(); item < parts.count * rows * k; item += item_step()) {
    const Candidate<Wide<T>> own = parts.data[item];
    const Index row = item / k % rows;
    Index place = own.index < 0 ? k : 0;
    for (Index part = 0; part < parts.count && place < k; ++part) {
      const Candidate<Wide<T>>* rivals = parts.data + (part * rows + row) * k;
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
    if (out.candidates != nullptr) {
      out.candidates[row * k + place] = own;
    } else {
      out.values[row * k + place] = narrow<T>(own.value);
      out.indices[row * k + place] = own.index;
    }
  }
}

struct ReduceKernels {
  // Reduces x [outer, length, inner] along its middle, and divides by `divisor`.
  template <Reduction Op, Element T>
  static void reduce(Queue& queue, Index outer, Index length, Index inner, T* out, const T* x, Wide<T> divisor) {
    if (outer == 0 || inner == 0) return;
    cudaStream_t stream = stream_of(queue);
    Pass pass = pass_over(outer, length, inner);
    if (pass.chunks == 1) {
      run_pass<Op>(stream, pass, out, x, divisor);
      return;
    }
    // Each pass leaves at most 2^19 values, and far fewer than the one before, so all fit side by side.
    auto* partial = reinterpret_cast<Wide<T>*>(device_of(queue).workspace());
    run_pass<Op>(stream, pass, partial, x, 1);
    for (pass = pass_over(outer, pass.chunks, inner); pass.chunks > 1; pass = pass_over(outer, pass.chunks, inner)) {
      Wide<T>* next = partial + outer * pass.length * inner;
      run_pass<Op>(stream, pass, next, partial, 1);
      partial = next;
    }
    run_pass<Op>(stream, pass, out, partial, divisor);
  }

  // The best k of each row, in order, with their indices in the whole row.
  template <Element T>
  static void best_of_rows(Queue& queue, const Rows& rows, Index k, Candidate<Wide<T>>* out, const T* x) {
    if (rows.count == 0 || k == 0) return;
    // A few long rows, as when a model picks its next token, are cut up. The workspace holds 2^21 candidates.
    const Index wanted = k > 2048 ? 1 : min(32, 1024 / rows.count);
    const Index chunks = max(1, min(wanted, rows.length / max(4096, k)));
    auto* found = chunks > 1 ? reinterpret_cast<Candidate<Wide<T>>*>(device_of(queue).workspace()) : out;
    run_readers<T>(
        stream_of(queue), [](auto threads) { return best_of_rows_kernel<decltype(threads)::value, T>; },
        chunks * rows.count, rows.length / chunks, rows, chunks, k, found, x);
    if (chunks > 1) merge<T>(queue, rows.count, k, {found, chunks}, {out, nullptr, nullptr});
  }

  // Merges candidates [parts, rows, k].
  template <Element T>
  static void best_of_parts(Queue& queue, Index rows, Index k, const Parts<Candidate<Wide<T>>>& parts,
                            Candidate<Wide<T>>* /*merged*/, T* values, Index* indices) {
    merge<T>(queue, rows, k, parts, {nullptr, values, indices});
  }

 private:
  template <Element T>
  static void merge(Queue& queue, Index rows, Index k, const Parts<Candidate<Wide<T>>>& parts,
                    const TopKOutput<T>& out) {
    run_items(stream_of(queue), best_of_parts_kernel<T>, parts.count * rows * k, rows, k, parts, out);
  }
};

}  // namespace typeshard::detail::gpu
