// Kernels that scale each row by its own statistics: norms, softmax and cross-entropy. A row may be part of a longer
// one, in which case one kernel measures the part, and another applies the statistics of all the parts.
#pragma once

#include <cmath>

#include "typeshard/backend/cuda/fold.hpp"
#include "typeshard/backend/cuda/queue.hpp"
#include "typeshard/core/kernel_arguments.hpp"

namespace typeshard::detail::gpu {

// Two passes, because E[x^2] - E[x]^2 cancels when the mean is large.
template <int Threads, Floating T, int W>
__device__ __forceinline__ Moments<Wide<T>> measure_moments(RowReader<Threads, T, W>& row, bool centred) {
  const auto count = static_cast<Wide<T>>(row.length());
  const Wide<T> mean = centred && row.length() > 0 ? row.template fold<Reduction::sum>() / count : 0;
  const auto square = [mean](Wide<T> value) { return (value - mean) * (value - mean); };
  return {count, mean, row.template fold<Reduction::sum>(square)};
}

template <int Threads, Floating T>
__device__ __forceinline__ Moments<Wide<T>> measure_moments(const T* x, Index length, bool centred) {
  RowReader<Threads, T> row(x, length);
  return measure_moments(row, centred);
}

// One pass: a thread rescales its sum whenever its peak rises.
// `also` is called with each tile in hand.
template <int Threads, Floating T, class Also>
__device__ __forceinline__ Exponentials<Wide<T>> measure_exponentials(RowReader<Threads, T>& row, Also also) {
  using V = Wide<T>;
  Exponentials<V> own{lowest<T>, 0};
  row.each_tile([&] {
    const V peak = row.fold_tile(own.peak, Higher{}, Unchanged{});
    const V shift = shift_for(peak);
    const V sum = row.fold_tile(0, Add{}, [shift](V value) { return exp_for<T>(value - shift); });
    own.sum = own.sum * exp_for<T>(own.peak - shift) + sum;
    own.peak = peak;
    also();
  });
  const V peak = across_block<Threads>(own.peak, Higher{});
  return {peak, across_block<Threads>(own.sum * exp_for<T>(own.peak - shift_for(peak)), Add{})};
}

template <int Threads, Floating T>
__global__ void moments_kernel(Rows rows, bool centred, Moments<Wide<T>>* out, const T* x) {
  for (Index row = blockIdx.x; row < rows.count; row += gridDim.x) {
    const auto moments = measure_moments<Threads>(x + row * rows.length, rows.length, centred);
    if (threadIdx.x == 0) out[row] = moments;
  }
}

template <int Threads, Floating T, Floating W>
__global__ void normalise_kernel(Rows rows, bool centred, Parts<Moments<Wide<T>>> parts, Wide<T> eps, T* out,
                                 const T* x, const W* weight, const W* bias) {
  constexpr int w = lanes_for<T, W>;
  for (Index row = blockIdx.x; row < rows.count; row += gridDim.x) {
    const Index start = row * rows.length;
    RowReader<Threads, T, w> reader(x + start, rows.length);
    const auto all = parts.count > 0 ? merged_row(parts, rows.count, row) : measure_moments(reader, centred);
    const Wide<T> scale = 1 / std::sqrt(all.squares / static_cast<Wide<T>>(rows.whole_length) + eps);
    const auto write = [&](Index at, int left, Pack<Wide<T>, w> y) {
      const auto factors = read<w>(weight + at, left).widened();
      TYPESHARD_EACH_LANE
      for (int lane = 0; lane < w; ++lane) y.at[lane] = (y.at[lane] - all.mean) * scale * factors.at[lane];
      if (bias != nullptr) {
        const auto shifts = read<w>(bias + at, left).widened();
        TYPESHARD_EACH_LANE
        for (int lane = 0; lane < w; ++lane) y.at[lane] += shifts.at[lane];
      }
      store(out + start + at, left, y);
    };
    reader.each_tile([&] { reader.each_pack(write); });
  }
}

template <int Threads, Floating T>
__global__ void exponentials_kernel(Rows rows, Exponentials<Wide<T>>* out, const T* x) {
  for (Index row = blockIdx.x; row < rows.count; row += gridDim.x) {
    RowReader<Threads, T> reader(x + row * rows.length, rows.length);
    const auto exponentials = measure_exponentials(reader, [] {});
    if (threadIdx.x == 0) out[row] = exponentials;
  }
}

template <int Threads, Floating T>
__global__ void softmax_kernel(Rows rows, Parts<Exponentials<Wide<T>>> parts, T* out, const T* x) {
  constexpr int w = lanes_for<T>;
  for (Index row = blockIdx.x; row < rows.count; row += gridDim.x) {
    const Index start = row * rows.length;
    RowReader<Threads, T> reader(x + start, rows.length);
    const auto all = parts.count > 0 ? merged_row(parts, rows.count, row) : measure_exponentials(reader, [] {});
    const Wide<T> scale = 1 / all.sum;
    const auto write = [&](Index at, int left, Pack<Wide<T>, w> y) {
      TYPESHARD_EACH_LANE
      for (int lane = 0; lane < w; ++lane) y.at[lane] = exp_for<T>(y.at[lane] - all.peak) * scale;
      store(out + start + at, left, y);
    };
    reader.each_tile([&] { reader.each_pack(write); });
  }
}

template <int Threads, Floating T, Integer Id>
__global__ void logit_sums_kernel(Rows rows, Index ignored, LogitSums<Wide<T>>* out, const T* logits, const Id* targets,
                                  Alarm alarm) {
  for (Index row = blockIdx.x; row < rows.count; row += gridDim.x) {
    const T* x = logits + row * rows.length;
    const auto target = static_cast<Index>(targets[row]);
    LogitSums<Wide<T>> sums{};
    if (target != ignored) {
      if (threadIdx.x == 0 && (target < 0 || target >= alarm.limit)) alarm.raise(target);
      RowReader<Threads, T> reader(x, rows.length);
      Wide<T> total = 0;
      sums.exponentials = measure_exponentials(reader, [&] { total += reader.fold_tile(0, Add{}, Unchanged{}); });
      sums.total = across_block<Threads>(total, Add{});
      if (target >= rows.offset && target < rows.offset + rows.length) sums.target = widen(x[target - rows.offset]);
    }
    if (threadIdx.x == 0) out[row] = sums;
  }
}

// One block.
template <class S, Integer Id>
__global__ void sum_losses_kernel(Rows rows, Index ignored, double smoothing, Parts<LogitSums<S>> parts, LossSum* out,
                                  const Id* targets) {
  LossSum own{};
  for (Index row = threadIdx.x; row < rows.count; row += block_threads) {
    if (static_cast<Index>(targets[row]) == ignored) continue;
    const LogitSums<S> all = merged_row(parts, rows.count, row);
    const double peak = all.exponentials.peak;
    // A term of weight 0 is left out, since a logit of -inf would turn it into NaN.
    double loss = std::log(static_cast<double>(all.exponentials.sum));
    if (smoothing < 1) loss += (1 - smoothing) * (peak - all.target);
    if (smoothing > 0) loss += smoothing * (peak - all.total / static_cast<double>(rows.whole_length));
    own.merge({loss, 1});
  }
  const LossSum sum{across_block<block_threads>(own.total, Add{}), across_block<block_threads>(own.count, Add{})};
  if (threadIdx.x == 0) *out = sum;
}

// One thread. With nothing counted, 0 / 0 gives the NaN that is wanted.
template <Floating T>
__global__ void mean_loss_kernel(Parts<LossSum> parts, T* out) {
  const LossSum all = merged_row(parts, 1, 0);
  *out = narrow<T>(all.total / all.count);
}

struct RowKernels {
  // Without `centred`, the moments are about 0, as RMS norm has them.
  template <Floating T>
  static void moments(Queue& queue, const Rows& rows, bool centred, Moments<Wide<T>>* out, const T* x) {
    run_readers<T>(
        stream_of(queue), [](auto threads) { return moments_kernel<decltype(threads)::value, T>; }, rows.count,
        rows.length, rows, centred, out, x);
  }

  // `bias` may be null.
  template <Floating T, Floating W>
  static void normalise(Queue& queue, const Rows& rows, bool centred, const Parts<Moments<Wide<T>>>& parts, double eps,
                        T* out, const T* x, const W* weight, const W* bias) {
    run_readers<T>(
        stream_of(queue), [](auto threads) { return normalise_kernel<decltype(threads)::value, T, W>; }, rows.count,
        rows.length, rows, centred, parts, static_cast<Wide<T>>(eps), out, x, weight, bias);
  }

  template <Floating T>
  static void exponentials(Queue& queue, const Rows& rows, Exponentials<Wide<T>>* out, const T* x) {
    run_readers<T>(
        stream_of(queue), [](auto threads) { return exponentials_kernel<decltype(threads)::value, T>; }, rows.count,
        rows.length, rows, out, x);
  }

  template <Floating T>
  static void softmax(Queue& queue, const Rows& rows, const Parts<Exponentials<Wide<T>>>& parts, T* out, const T* x) {
    run_readers<T>(
        stream_of(queue), [](auto threads) { return softmax_kernel<decltype(threads)::value, T>; }, rows.count,
        rows.length, rows, parts, out, x);
  }

  template <Floating T, Integer Id>
  static void logit_sums(Queue& queue, const Rows& rows, Index ignored, LogitSums<Wide<T>>* out, const T* logits,
                         const Id* targets, const Guard& guard) {
    run_readers<T>(
        stream_of(queue), [](auto threads) { return logit_sums_kernel<decltype(threads)::value, T, Id>; }, rows.count,
        rows.length, rows, ignored, out, logits, targets, device_of(queue).arm(guard));
  }

  template <class S, Integer Id>
  static void sum_losses(Queue& queue, const Rows& rows, Index ignored, double smoothing,
                         const Parts<LogitSums<S>>& parts, LossSum* out, const Id* targets) {
    run_blocks(stream_of(queue), sum_losses_kernel<S, Id>, 1, block_threads, rows, ignored, smoothing, parts, out,
               targets);
  }

  template <Floating T>
  static void mean_loss(Queue& queue, const Parts<LossSum>& parts, T* out) {
    run_blocks(stream_of(queue), mean_loss_kernel<T>, 1, 1, parts, out);
  }
};

}  // namespace typeshard::detail::gpu
