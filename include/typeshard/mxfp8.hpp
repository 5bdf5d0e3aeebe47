// typeshard.hpp, and with it tensors and products in MXFP8.
#pragma once

// These two first, so that compilers print the shortest chain of includes above an error.
#include "typeshard/plan/rules.hpp"

#include "typeshard/ops/perform.hpp"

#include "typeshard/cpu/mxfp8.hpp"
#include "typeshard/ops/mxfp8.hpp"
#include "typeshard/typeshard.hpp"

#if defined(__CUDACC__) || defined(TYPESHARD_HOST_KERNELS)
#include "typeshard/cuda/mxfp8.hpp"
#endif
