// All of typeshard that needs only the standard library and threads.
#pragma once

// These two first, so that compilers print the shortest chain of includes above an error.
#include "typeshard/sharding/errors.hpp"

#include "typeshard/ops/op.hpp"

#include "typeshard/backend/cpu/kernels.hpp"
#include "typeshard/nn/linear.hpp"
#include "typeshard/nn/mlp.hpp"
#include "typeshard/ops/arithmetic.hpp"
#include "typeshard/ops/cast.hpp"
#include "typeshard/ops/concat.hpp"
#include "typeshard/ops/constants.hpp"
#include "typeshard/ops/cross_entropy.hpp"
#include "typeshard/ops/custom.hpp"
#include "typeshard/ops/dropout.hpp"
#include "typeshard/ops/embedding.hpp"
#include "typeshard/ops/gradients.hpp"
#include "typeshard/ops/linear.hpp"
#include "typeshard/ops/matmul.hpp"
#include "typeshard/ops/norm.hpp"
#include "typeshard/ops/normal.hpp"
#include "typeshard/ops/reduce.hpp"
#include "typeshard/ops/reshape.hpp"
#include "typeshard/ops/slice.hpp"
#include "typeshard/ops/softmax.hpp"
#include "typeshard/ops/swiglu_cpu.hpp"
#include "typeshard/ops/top_k_cpu.hpp"
#include "typeshard/ops/transpose.hpp"
#include "typeshard/ops/unary.hpp"
#include "typeshard/ops/where.hpp"
#include "typeshard/sharding.hpp"
