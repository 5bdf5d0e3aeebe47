// Kernels of the backward pass that the forward ones cannot stand in for. They take float or double.
#pragma once

#include <cmath>
#include <concepts>

#include "typeshard/backend/cuda/elementwise.hpp"
#include "typeshard/backend/cuda/rows.hpp"
#include "typeshard/core/gradient_arguments.hpp"

namespace typeshard::detail::gpu {

// g times the slope at `at`, which is the function's argument or its result.
template <Unary Op>
struct Slope {
  template <std::floating_point V>
  __device__ __forceinline__ V operator()(V g, V at) const {
    // The slopes have reached their limits by 1000, and an infinity would turn them into NaN.
    [[maybe_unused]] const V x = at > 1000 ? 1000 : (at < -1000 ? -1000 : at);
    if constexpr (Op == Unary::relu) {
      return at <= 0 ? 0 : g;
    } else if constexpr (Op == Unary::abs) {
      return at > 0 ? g : (at < 0 ? -g : 0);
    } else if constexpr (Op == Unary::sqrt) {
      return g / (at + at);
    } else if constexpr (Op == Unary::tanh) {
      return g * (1 - at * at);
    } else if constexpr (Op == Unary::sigmoid) {
      return g * (at * (1 - at));
    } else if constexpr (Op == Unary::silu) {
      const V s = sigmoid_of(x);
      return g * (s + x * s * (1 - s));
    } else if constexpr (Op == Unary::gelu_tanh) {
      constexpr auto linear = static_cast<V>(1.5957691216057308);
      constexpr auto cubic = static_cast<V>(1.5957691216057308 * 0.044715);
      const V s = sigmoid_of(x * (x * x * cubic + linear));
      return g * (s + x * s * (1 - s) * (x * x * (3 * cubic) + linear));
    } else {
      static_assert(Op == Unary::gelu);
      const V density = std::exp(-x * x / 2) * static_cast<V>(0.3989422804014327);
      return g * (std::erfc(x * static_cast<V>(-0.7071067811865476)) / 2 + x * density);
    }
  }
};

template <std::floating_point T>
__global__ void swiglu_gradient_kernel(Index count, Index length, T* out, const T* x, const T* g) {
  for (Index item = first_item(); item < count; item += item_step()) {
    const Index at = item + item / length * length;
    const T gate = x[at];
    const T s = sigmoid_of(gate);
    const T scaled = g[item] * s;
    out[at] = scaled * x[at + length] * (1 + gate * (1 - s));
    out[at + length] = scaled * gate;
  }
}

template <int Threads, std::floating_point T>
__global__ void norm_sums_kernel(NormGradient<T> p, NormSums<T>* out) {
  for (Index row = blockIdx.x; row < p.rows.count; row += gridDim.x) {
    const Index start = row * p.rows.length;
    const Moments<T> moments = measure_moments<Threads>(p.x + start, p.rows.length, p.centred);
    T sum = 0;
    T dot = 0;
    for (Index i = threadIdx.x; i < p.rows.length; i += Threads) {
      const T v = p.g[start + i] * p.weight[i];
      sum += v;
      dot += v * (p.x[start + i] - moments.mean);
    }
    sum = across_block<Threads>(sum, Add{});
    dot = across_block<Threads>(dot, Add{});
    if (threadIdx.x == 0) out[row] = NormSums<T>{moments, sum, dot};
  }
}

template <int Threads, std::floating_point T>
__global__ void norm_gradient_kernel(NormGradient<T> p, Parts<NormSums<T>> parts) {
  for (Index row = blockIdx.x; row < p.rows.count; row += gridDim.x) {
    const NormSlope<T> slope(merged_row(parts, p.rows.count, row), p.rows.whole_length, p.centred, p.eps);
    for (Index i = threadIdx.x; i < p.rows.length; i += Threads) {
      const Index at = row * p.rows.length + i;
      const T g = p.g[at];
      const T n = (p.x[at] - slope.mean) * slope.scale;
      if (p.dx != nullptr) p.dx[at] = (g * p.weight[i] - slope.shift - n * slope.tilt) * slope.scale;
      if (p.products != nullptr) p.products[at] = g * n;
    }
  }
}

template <int Threads, std::floating_point T, Integer Id>
__global__ void loss_gradient_kernel(LossGradient<T, Id> p) {
  const double share = *p.g / merged_row(p.losses, 1, 0).count;
  for (Index row = blockIdx.x; row < p.rows.count; row += gridDim.x) {
    const bool is_ignored = static_cast<Index>(p.targets[row]) == p.ignored;
    const LossSlope<T> slope(p, row, share);
    for (Index i = threadIdx.x; i < p.rows.length; i += Threads) {
      const Index at = row * p.rows.length + i;
      const T taken = i == slope.target ? slope.hit : 0;
      p.out[at] = is_ignored ? 0 : std::exp(p.logits[at] - slope.peak) * slope.scale - slope.spread - taken;
    }
  }
}

// Chains the rows of one id in order, so that their sum needs no atomics: links[i] is the next such row or -1, and
// links[count + i] says whether row i has an earlier one, and starts as 0.
template <Integer Id>
__global__ void link_rows_kernel(Index count, const Id* ids, Index* links) {
  for (Index i = first_item(); i < count; i += item_step()) {
    Index next = i + 1;
    while (next < count && ids[next] != ids[i]) ++next;
    links[i] = next < count ? next : -1;
    if (next < count) links[count + next] = 1;
  }
}

template <std::floating_point T, Integer Id>
__global__ void add_rows_kernel(RowSums<T, Id> p, const Index* links) {
  for (Index item = first_item(); item < p.count * p.length; item += item_step()) {
    const Index first = item / p.length;
    const Index column = item - first * p.length;
    const Index row = static_cast<Index>(p.ids[first]) - p.first;
    if (links[p.count + first] != 0 || !p.adds_to(row)) continue;
    T total = p.table[row * p.length + column];
    for (Index i = first; i >= 0; i = links[i]) total += p.g[i * p.length + column];
    p.table[row * p.length + column] = total;
  }
}

template <std::floating_point T>
__global__ void scatter_kernel(Span span, Index offset, Index k, T* out, const T* g, const Index* indices) {
  for (Index i = first_item(); i < span.outer * k * span.inner; i += item_step()) {
    const Index at = indices[i] - offset;
    if (at < 0 || at >= span.length) continue;
    out[(i / (k * span.inner) * span.length + at) * span.inner + i % span.inner] = g[i];
  }
}

// The CPU's kernels of the same names say what these take.
struct GradientKernels {
  static constexpr bool multiplies_halves = true;

  template <Unary Op, std::floating_point T>
  static void slope(Queue& queue, Index count, T* out, const T* g, const T* at) {
    map(queue, Slope<Op>{}, dense_copy(count), out, Input<T>{g}, Input<T>{at});
  }

  template <std::floating_point T>
  static void swiglu_gradient(Queue& queue, Index rows, Index length, T* out, const T* x, const T* g) {
    run_items(stream_of(queue), swiglu_gradient_kernel<T>, rows * length, rows * length, length, out, x, g);
  }

  template <std::floating_point T>
  static void norm_sums(Queue& queue, const NormGradient<T>& p, NormSums<T>* out) {
    run_rows(stream_of(queue), norm_sums_kernel<warp_threads, T>, norm_sums_kernel<block_threads, T>, p.rows.count,
             p.rows.length, p, out);
  }

  template <std::floating_point T>
  static void norm_gradient(Queue& queue, const NormGradient<T>& p, const Parts<NormSums<T>>& parts) {
    run_rows(stream_of(queue), norm_gradient_kernel<warp_threads, T>, norm_gradient_kernel<block_threads, T>,
             p.rows.count, p.rows.length, p, parts);
  }

  template <std::floating_point T, Integer Id>
  static void loss_gradient(Queue& queue, const LossGradient<T, Id>& p) {
    run_rows(stream_of(queue), loss_gradient_kernel<warp_threads, T, Id>, loss_gradient_kernel<block_threads, T, Id>,
             p.rows.count, p.rows.length, p);
  }

  template <std::floating_point T, Integer Id>
  static void add_rows(Queue& queue, const RowSums<T, Id>& p, Index* workspace) {
    if (p.count == 0 || p.length == 0 || p.held == 0) return;
    queue.fill(reinterpret_cast<std::byte*>(workspace + p.count), p.count, sizeof(Index), 0);
    run_items(stream_of(queue), link_rows_kernel<Id>, p.count, p.count, p.ids, workspace);
    run_items(stream_of(queue), add_rows_kernel<T, Id>, p.count * p.length, p, static_cast<const Index*>(workspace));
  }

  template <std::floating_point T>
  static void scatter(Queue& queue, const Span& span, Index offset, Index k, T* out, const T* g, const Index* indices) {
    run_items(stream_of(queue), scatter_kernel<T>, span.outer * k * span.inner, span, offset, k, out, g, indices);
  }
};

}  // namespace typeshard::detail::gpu
