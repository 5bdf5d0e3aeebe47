// All of typeshard that needs only the standard library and threads.
#pragma once

// These two first, so that compilers print the shortest chain of includes above an error.
#include "typeshard/sharding/errors.hpp"

#include "typeshard/ops/perform.hpp"

#include "typeshard/backend/cpu/kernels.hpp"
#include "typeshard/nn/linear.hpp"
#include "typeshard/nn/mlp.hpp"
#include "typeshard/ops/constants.hpp"
#include "typeshard/ops/custom.hpp"
#include "typeshard/ops/elementwise.hpp"
#include "typeshard/ops/gradients.hpp"
#include "typeshard/ops/misuse.hpp"
#include "typeshard/ops/networks.hpp"
#include "typeshard/ops/products.hpp"
#include "typeshard/ops/random.hpp"
#include "typeshard/ops/reductions.hpp"
#include "typeshard/ops/shapes.hpp"
#include "typeshard/sharding.hpp"
