// typeshard.hpp, and with it grouped MLPs, routers, and shared and routed experts.
#pragma once

// These two first, so that compilers print the shortest chain of includes above an error.
#include "typeshard/sharding/errors.hpp"

#include "typeshard/ops/op.hpp"

#include "typeshard/moe/grouped.hpp"
#include "typeshard/moe/router.hpp"
#include "typeshard/moe/shared_expert.hpp"

#include "typeshard/moe/experts.hpp"
#include "typeshard/typeshard.hpp"

// Not in cuda.hpp, since CUB's sort is slow to parse.
#if defined(__CUDACC__) || defined(TYPESHARD_HOST_KERNELS)
#include "typeshard/moe/cuda.cuh"
#endif
