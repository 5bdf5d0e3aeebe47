// Matrix products of every pair of element types: what cuBLASLt lacks is converted for it, or has a kernel here.
#pragma once

#include <concepts>
#include <cstddef>

#include "typeshard/backend/cuda/blas.hpp"
#include "typeshard/backend/cuda/fold.hpp"
#include "typeshard/backend/cuda/map.hpp"
#include "typeshard/backend/cuda/workspace.hpp"

namespace typeshard::detail::gpu {

template <Transpose B, Integer T>
__global__ void integer_product_kernel(Product<T, T> p) {
  for (Index item = first_item(); item < p.m * p.n; item += item_step()) {
    const Index row = item / p.n;
    const Index column = item % p.n;
    auto sum = math::wrapping(p.bias != nullptr ? p.bias[column] : T{});
    for (Index i = 0; i < p.k; ++i) {
      sum += math::wrapping(p.a[B == Transpose::tn ? i * p.m + row : row * p.k + i]) *
             math::wrapping(p.b[B == Transpose::nt ? column * p.k + i : i * p.n + column]);
    }
    p.c[item] = static_cast<T>(sum);
  }
}

// A warp takes one row of the weight, and reads it once for all the rows of a.
template <Half W>
__global__ void few_rows_kernel(Product<float, W> p) {
  constexpr int w = lanes_for<W>;
  for (Index column = blockIdx.x; column < p.n; column += gridDim.x) {
    float sums[few_rows] = {};
    const auto multiply = [&](Index at, int left, const Pack<float, w>& weights) {
      TYPESHARD_EACH_LANE
      for (int row = 0; row < few_rows; ++row) {
        if (row >= p.m) break;
        const auto x = load<w>(p.a + row * p.k + at, left);
        TYPESHARD_EACH_LANE
        for (int lane = 0; lane < w; ++lane) {
          if (lane < left) sums[row] += x.at[lane] * weights.at[lane];
        }
      }
    };
    RowReader<warp_threads, W> reader(p.b + column * p.k, p.k);
    reader.each_tile([&] { reader.each_pack(multiply); });
    TYPESHARD_EACH_LANE
    for (int row = 0; row < few_rows; ++row) {
      if (row >= p.m) break;
      const float sum = across_block<warp_threads>(sums[row], Add{});
      if (threadIdx.x == 0) p.c[row * p.n + column] = p.bias != nullptr ? sum + p.bias[column] : sum;
    }
  }
}

struct GemmKernels {
  static constexpr bool takes_narrow_bias = true;
  static constexpr bool has_half_backward_gemm = true;

  template <Transpose B, Element X, Element W>
  static Index gemm_workspace_bytes(const Product<X, W>& p) {
    return product_workspace<B>(p);
  }

  template <Transpose B, Element X, Element W>
  static void gemm(Queue& queue, const Product<X, W>& p, [[maybe_unused]] std::byte* workspace) {
    if (p.m == 0 || p.n == 0 || (p.k == 0 && p.accumulate)) return;
    if constexpr (has_few_rows_kernel<B, X, W>) {
      if (p.m <= few_rows) {
        run_blocks(stream_of(queue), few_rows_kernel<W>, grid_of(p.n), warp_threads, p);
        return;
      }
    }
    if constexpr (Integer<X>) {
      run_items(stream_of(queue), integer_product_kernel<B, X>, p.m * p.n, p);
    } else if (p.k == 0) {
      add_bias<Wide<X>>(queue, p, nullptr);
    } else {
      floating_product(queue, B, p, workspace);
    }
  }

  // `count` products like `p`, which has no bias and no size of 0. Operands lie `a_step` and `b_step` elements apart,
  // and results follow each other.
  template <Transpose B, Floating T>
  static void batched_gemm(Queue& queue, const Product<T, T>& p, Index count, Index a_step, Index b_step) {
    const Batch batch{count, a_step, b_step};
    const Gemm problem{p.m, p.n, p.k, B, dtype_of<T>, dtype_of<T>, p.a, p.b, nullptr, p.c, batch};
    Blas::of(device_of(queue)).multiply_batch(problem);
  }

 private:
  template <Floating X, Floating W>
  static void floating_product(Queue& queue, Transpose right, const Product<X, W>& p, std::byte* workspace) {
    Blas& blas = Blas::of(device_of(queue));
    const Widened widened(p);
    Gemm problem{p.m, p.n, p.k, right, dtype_of<X>, dtype_of<X>, p.a, p.b, nullptr, p.c};
    problem.accumulate = p.accumulate;
    if constexpr (!std::same_as<X, W>) {
      problem.input = DType::f32;
      problem.a = as_floats(queue, p.m * p.k, p.a, workspace + widened.a);
      problem.b = as_floats(queue, p.n * p.k, p.b, workspace + widened.b);
    }
    if (widened.has_c) {
      problem.output = DType::f32;
      problem.c = workspace + widened.c;
      blas.multiply(problem);
      add_bias(queue, p, static_cast<const Wide<X>*>(problem.c));
      return;
    }
    problem.bias = p.narrow_bias != nullptr ? static_cast<const void*>(p.narrow_bias) : p.bias;
    if (blas.multiply(problem)) return;
    problem.bias = nullptr;
    blas.multiply(problem);
    add_bias<X>(queue, p, p.c);
  }

  template <Floating T>
  static const float* as_floats([[maybe_unused]] Queue& queue, [[maybe_unused]] Index count, const T* x,
                                [[maybe_unused]] std::byte* room) {
    if constexpr (Half<T>) {
      map(queue, Identity{}, DenseLoop{count}, reinterpret_cast<float*>(room), Input<T>{x});
      return reinterpret_cast<const float*>(room);
    } else {
      return x;
    }
  }

  // Writes sums + bias to the result. Either may be absent.
  template <Floating S, Floating X, Floating W>
  static void add_bias(Queue& queue, const Product<X, W>& p, const S* sums) {
    const Loops<2> loops = strided_rows(p.m, p.n, p.n, 0);
    if (p.narrow_bias != nullptr) {
      map(queue, Add{}, loops, p.c, Input<S>{sums}, Input<X>{p.narrow_bias});
    } else {
      map(queue, Add{}, loops, p.c, Input<S>{sums}, Input<Wide<X>>{p.bias});
    }
  }
};

}  // namespace typeshard::detail::gpu
