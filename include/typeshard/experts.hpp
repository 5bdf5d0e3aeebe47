// typeshard.hpp, and with it grouped MLPs, routers, and shared and routed experts.
#pragma once

// These two first, so that compilers print the shortest chain of includes above an error.
#include "typeshard/plan/rules.hpp"

#include "typeshard/ops/perform.hpp"

#include "typeshard/cpu/experts.hpp"
#include "typeshard/nn/grouped.hpp"
#include "typeshard/nn/router.hpp"
#include "typeshard/nn/shared_expert.hpp"

#include "typeshard/nn/experts.hpp"
#include "typeshard/typeshard.hpp"

// Not in cuda.hpp, since CUB's sort is slow to parse.
#if defined(__CUDACC__) || defined(TYPESHARD_HOST_KERNELS)
#include "typeshard/cuda/experts.hpp"
#endif
