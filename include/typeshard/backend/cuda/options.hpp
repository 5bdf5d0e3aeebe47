// The GPU as a device of meshes, and the settings of a launch on it.
#pragma once

#include <functional>
#include <vector>

#include "typeshard/backend/cuda/api.hpp"

// What ncclComm_t points to, so that a build without NCCL has the same types.
struct ncclComm;  // NOLINT(readability-identifier-naming)

namespace typeshard {

/// The device of meshes whose ranks are NVIDIA GPUs.
struct Cuda {
  static constexpr const char* device_name = "cuda";
};

/// What a program supplies to one rank for the length of a launch. None of it is ever aborted or destroyed.
struct CudaResources {
  /// By default that of `stream`, or else the local rank modulo the number of GPUs.
  int device = -1;
  /// The compute stream. Null makes a new one; the default stream is `cudaStreamLegacy`.
  cudaStream_t stream = nullptr;
  /// An `ncclComm_t` of all the ranks, in their order.
  ncclComm* world = nullptr;
  /// One for each axis of the mesh, or none: of the ranks along that axis, in their order. Any may be null.
  std::vector<ncclComm*> axes{};
};

/// Passed as `launch<M>(function, {.cuda = &settings})`.
struct CudaOptions {
  /// Lets products of floats round their inputs to TF32.
  bool tf32 = false;
  /// Lets NCCL sum 16-bit values, rounding at every step, instead of summing them in fp32 and rounding once.
  bool nccl_rounding = false;
  /// Called once on each rank's thread, before anything is made. All ranks must supply the same kinds of communicator.
  std::function<CudaResources(int rank)> adopt{};
  /// Lets data between different GPUs go through host memory where NCCL cannot be used, instead of failing the launch.
  bool host_staging = false;
};

}  // namespace typeshard
