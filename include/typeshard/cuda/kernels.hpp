// Gathers the GPU's compute kernels under the names by which every device offers them.
#pragma once

#include "typeshard/cuda/attention.hpp"
#include "typeshard/cuda/elementwise.hpp"
#include "typeshard/cuda/gradients.hpp"
#include "typeshard/cuda/indexed.hpp"
#include "typeshard/cuda/options.hpp"
#include "typeshard/cuda/products.hpp"
#include "typeshard/cuda/reduce.hpp"
#include "typeshard/cuda/rope.hpp"
#include "typeshard/cuda/rows.hpp"

namespace typeshard::detail {
namespace gpu {

// Defined by experts.hpp.
struct ExpertKernels;

}  // namespace gpu

template <>
struct Kernels<Cuda> : gpu::ElementwiseKernels,
                       gpu::GradientKernels,
                       gpu::IndexedKernels,
                       gpu::ProductKernels,
                       gpu::ReduceKernels,
                       gpu::RowKernels {
  using Attention = gpu::attention::AttentionKernels;
  using Rope = gpu::RopeKernels;
  using Experts = gpu::ExpertKernels;
};

}  // namespace typeshard::detail
