// Meshes, typed tensors and redistribution, without any compute kernel: for engines that bring their own.
#pragma once

// First, so that compilers print the shortest chain of includes above an error.
#include "typeshard/sharding/errors.hpp"

#include "typeshard/ops/roll.hpp"
#include "typeshard/ops/with_halo.hpp"
#include "typeshard/tensor/create.hpp"
#include "typeshard/tensor/halo_exchange.hpp"
#include "typeshard/tensor/launch.hpp"
#include "typeshard/tensor/layout.hpp"
#include "typeshard/tensor/misuse.hpp"
#include "typeshard/tensor/plan.hpp"
#include "typeshard/tensor/redistribute.hpp"
#include "typeshard/tensor/root_collectives.hpp"
#include "typeshard/tensor/tabulate.hpp"
#include "typeshard/tensor/with_split.hpp"
