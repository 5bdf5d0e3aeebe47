// The primitives that every device supplies, in a dry run: each counts its bytes and FLOPs, and calls no functor.
#pragma once

#include "typeshard/backend/cpu/kernels.hpp"
#include "typeshard/backend/cuda/workspace.hpp"
#include "typeshard/backend/dry/queue.hpp"

namespace typeshard::detail {

// runtime/context.hpp, which knows the tensors' sizes, counts `for_each_row` and tuned kernels with `count_bytes`.
template <>
struct Kernels<Dry> {
  static void count_bytes(Queue& queue, Index bytes) { dry::accounts(queue).stream(bytes, 1); }

  template <Element Out, Element... In>
  static void map(Queue& queue, const auto& /*function*/, const std::type_identity_t<Loops<sizeof...(In)>>& loops,
                  Out* out, Input<In>... in) {
    dry::pass(queue, loops.size(), out, in.data...);
  }

  static void map_indexed(Queue& queue, const auto& /*function*/, const Copy& positions, auto* out, auto*... in) {
    dry::pass(queue, positions.size(), out, in...);
  }

  // For a functor that handles an index and a weight or two.
  static void for_each(Queue& queue, const auto& /*function*/, Index count, auto*... /*data*/) {
    dry::accounts(queue).stream(count, 16);
  }

  template <Reduction Op, Element T>
  static void reduce(Queue& queue, const Span& span, T* /*out*/, const T* x, Wide<T> /*divisor*/) {
    dry::pass(queue, span.outer * span.length * span.inner, x);
  }

  static DeviceAssert arm(Queue& /*queue*/, const DeviceAssert& check) { return check; }

  static constexpr bool takes_narrow_bias = true;
  // Only if it stands for a GPU.
  static constexpr bool has_half_backward_gemm = true;
  static bool is_gpu(Queue& queue) { return dry::accounts(queue).hardware().is_gpu; }

  // None: only `gemm` has the queue that says which device is meant, so it takes the workspace itself.
  template <Transpose B, Element X, Element W>
  static Index gemm_workspace_bytes(const Product<X, W>& /*p*/) {
    return 0;
  }

  template <Transpose B, Element X, Element W>
  static void gemm(Queue& queue, const Product<X, W>& p, std::byte* /*workspace*/) {
    if (p.m == 0 || p.n == 0) return;
    dry::DryQueue& dry = dry::accounts(queue);
    dry.use_workspace(is_gpu(queue) ? gpu::product_workspace<B>(p) : Kernels<Cpu>::gemm_workspace_bytes<B>(p));
    const auto m = static_cast<double>(p.m);
    const auto n = static_cast<double>(p.n);
    const auto k = static_cast<double>(p.k);
    dry.compute(2 * m * n * k, m * (k + (p.accumulate ? 2 * n : n)) * sizeof(X) + n * k * sizeof(W));
  }
};

}  // namespace typeshard::detail
