// typeshard.hpp, and with it tensors and products in MXFP8.
#pragma once

// These two first, so that compilers print the shortest chain of includes above an error.
#include "typeshard/sharding/errors.hpp"

#include "typeshard/ops/op.hpp"

#include "typeshard/quant/mxfp8/ops.hpp"
#include "typeshard/typeshard.hpp"

#if defined(__CUDACC__) || defined(TYPESHARD_HOST_KERNELS)
#include "typeshard/quant/cuda.cuh"
#include "typeshard/quant/mxfp8/cuda.cuh"
#endif
