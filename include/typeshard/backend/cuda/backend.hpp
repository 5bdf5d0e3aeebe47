// What the typed front asks of the GPU in order to move tensors, and to share them.
#pragma once

#include "typeshard/backend/cuda/loan.hpp"
#include "typeshard/backend/cuda/options.hpp"

namespace typeshard::detail {

template <>
struct Backend<Cuda> {
  using Loan = gpu::Loan;

  // Like NCCL, our transport goes by the type and the reduction that a transfer names.
  template <Element T, Reduction Op>
  static constexpr Combine combine = nullptr;
};

}  // namespace typeshard::detail
