// Training: named parameters, FSDP and optimizers. It needs only the standard library and threads.
#pragma once

#include "typeshard/typeshard.hpp"

#include "typeshard/train/adamw.hpp"
#include "typeshard/train/fsdp.hpp"
#include "typeshard/train/parameters.hpp"
#include "typeshard/train/sgd.hpp"
