// Gathers the GPU's compute kernels under the names by which every device offers them.
#pragma once

#include "typeshard/attention/cuda.cuh"
#include "typeshard/backend/cuda/elementwise.hpp"
#include "typeshard/backend/cuda/gradients.hpp"
#include "typeshard/backend/cuda/indexed.hpp"
#include "typeshard/backend/cuda/options.hpp"
#include "typeshard/backend/cuda/products.hpp"
#include "typeshard/backend/cuda/reduce.hpp"
#include "typeshard/backend/cuda/rope.hpp"
#include "typeshard/backend/cuda/rows.hpp"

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
