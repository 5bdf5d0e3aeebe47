// All of typeshard, with `Cuda` as a device. Needs nvcc, and links with cudart, cuBLASLt and NCCL.
#pragma once

#include "typeshard/typeshard.hpp"

// Before CUB, so that another compiler is told to use nvcc.
#include "typeshard/backend/cuda/api.hpp"

#include "typeshard/attention/cuda.cuh"
#include "typeshard/backend/cuda/access.hpp"
#include "typeshard/backend/cuda/graph.hpp"
#include "typeshard/backend/cuda/kernels.hpp"
#include "typeshard/backend/cuda/launch.hpp"
#include "typeshard/ops/softmax.cuh"
#include "typeshard/ops/swiglu.cuh"
#include "typeshard/ops/top_k.cuh"
#include "typeshard/train/optim/cuda.cuh"
