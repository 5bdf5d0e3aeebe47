// The primitives that every device supplies, on a GPU. backend/cpu/kernels.hpp says what each does.
#pragma once

#include <type_traits>

#include "typeshard/backend/cuda/backend.hpp"
#include "typeshard/backend/cuda/products.hpp"
#include "typeshard/backend/cuda/reduce.hpp"
#include "typeshard/backend/cuda/row.hpp"

namespace typeshard::detail {
namespace gpu {

template <class Function, class... Pointers>
__global__ void each_kernel(const __grid_constant__ Function function, Index count, Pointers... data) {
  for (Index i = first_item(); i < count; i += item_step()) function(i, data...);
}

}  // namespace gpu

template <>
struct Kernels<Cuda> : gpu::GemmKernels {
  // nvcc 13 would try to deduce from `loops`, and so refuse a DenseLoop.
  template <class Function, Element Out, Element... In>
  static void map(Queue& queue, const Function& function, const std::type_identity_t<Loops<sizeof...(In)>>& loops,
                  Out* out, Input<In>... in) {
    gpu::map(queue, function, loops, out, in...);
  }

  template <class Function, Element Out, Element... In>
  static void map_indexed(Queue& queue, const Function& function, const Copy& positions, Out* out, const In*... in) {
    constexpr int w = gpu::lanes_for<float, Out, In...>;
    const gpu::Packs packs = gpu::packs_of(positions, w);
    gpu::run_items(gpu::stream_of(queue), gpu::map_indexed_kernel<w, Function, Out, In...>, packs.count, function,
                   positions, packs, out, in...);
  }

  template <class Function, class... Pointers>
  static void for_each(Queue& queue, const Function& function, Index count, Pointers... data) {
    gpu::run_items(gpu::stream_of(queue), gpu::each_kernel<Function, Pointers...>, count, function, count, data...);
  }

  // A short row gets a single warp.
  template <class Function, class... Pointers>
  static void for_each_row(Queue& queue, const Function& function, Index rows, Index length, Pointers... data) {
    const bool is_short = length <= 512;
    gpu::run_blocks(gpu::stream_of(queue),
                    is_short ? gpu::each_row_kernel<gpu::warp_threads, Function, Pointers...>
                             : gpu::each_row_kernel<gpu::block_threads, Function, Pointers...>,
                    gpu::grid_of(rows), is_short ? gpu::warp_threads : gpu::block_threads, function, rows, length,
                    data...);
  }

  template <Reduction Op, Element T>
  static void reduce(Queue& queue, const Span& span, T* out, const T* x, Wide<T> divisor) {
    gpu::reduce<Op>(queue, span.outer, span.length, span.inner, out, x, divisor);
  }

  static gpu::ArmedAssert arm(Queue& queue, const DeviceAssert& check) { return gpu::device_of(queue).arm(check); }
};

}  // namespace typeshard::detail
