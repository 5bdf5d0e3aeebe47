// Training: named parameters, FSDP and optimizers. It needs only the standard library and threads.
#pragma once

#include "typeshard/typeshard.hpp"

#include "typeshard/train/fsdp/fsdp.hpp"
#include "typeshard/train/optim/adamw.hpp"
#include "typeshard/train/optim/sgd.hpp"
#include "typeshard/train/parameters.hpp"
