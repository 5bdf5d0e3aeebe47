// transformer.hpp, and with it quantised weights, for any of its layers.
#pragma once

#include "typeshard/transformer.hpp"

#include "typeshard/quant/ops.hpp"

#if defined(__CUDACC__) || defined(TYPESHARD_HOST_KERNELS)
#include "typeshard/quant/cuda.cuh"
#endif
