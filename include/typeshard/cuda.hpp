// All of typeshard, with `Cuda` as a device. Needs nvcc, and links with cudart, cuBLASLt and NCCL.
#pragma once

#include "typeshard/typeshard.hpp"

#include "typeshard/cuda/access.hpp"
#include "typeshard/cuda/graph.hpp"
#include "typeshard/cuda/kernels.hpp"
#include "typeshard/cuda/launch.hpp"
#include "typeshard/cuda/update.hpp"
