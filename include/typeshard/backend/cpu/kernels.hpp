// Gathers the CPU's compute kernels under the names by which every device offers them.
#pragma once

#include <cstddef>

#include "typeshard/backend/cpu/elementwise.hpp"
#include "typeshard/backend/cpu/gemm.hpp"
#include "typeshard/backend/cpu/glu.hpp"
#include "typeshard/backend/cpu/gradients.hpp"
#include "typeshard/backend/cpu/indexed.hpp"
#include "typeshard/backend/cpu/reduce.hpp"
#include "typeshard/backend/cpu/rows.hpp"
#include "typeshard/core/device.hpp"
#include "typeshard/core/kernel_arguments.hpp"

namespace typeshard::detail {
namespace cpu {

// Defined by transformer.hpp, so that other programs do not parse them.
namespace attention {
struct AttentionKernels;
}
struct RopeKernels;
// And by experts.hpp.
struct ExpertKernels;

struct ProductKernels {
  static constexpr bool takes_narrow_bias = false;

  template <Transpose B, Element X, Element W>
  static Index product_scratch_bytes(const Product<X, W>& p) {
    return gemm_scratch_bytes<left<B>, right<B>>(problem<B>(p));
  }

  template <Transpose B, Element X, Element W>
  static void product(Queue& /*queue*/, const Product<X, W>& p, std::byte* workspace) {
    gemm<left<B>, right<B>>(problem<B>(p), workspace);
  }

 private:
  template <Transpose B>
  static constexpr Order left = B == Transpose::tn ? Order::k_first : Order::k_last;
  template <Transpose B>
  static constexpr Order right = B == Transpose::nt ? Order::k_last : Order::k_first;

  template <Transpose B, Element X, Element W>
  static Gemm<X, W> problem(const Product<X, W>& p) {
    const Index lda = left<B> == Order::k_last ? p.k : p.m;
    const Index ldb = right<B> == Order::k_last ? p.k : p.n;
    return {p.m, p.n, p.k, p.a, lda, p.b, ldb, p.bias, p.c, p.n, p.accumulate, p.rounds_a};
  }
};

}  // namespace cpu

template <>
struct Kernels<Cpu> : cpu::ElementwiseKernels,
                      cpu::GluKernels,
                      cpu::GradientKernels,
                      cpu::IndexedKernels,
                      cpu::ProductKernels,
                      cpu::ReduceKernels,
                      cpu::RowKernels {
  using Attention = cpu::attention::AttentionKernels;
  using Rope = cpu::RopeKernels;
  using Experts = cpu::ExpertKernels;
};

}  // namespace typeshard::detail
