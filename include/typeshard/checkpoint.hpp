// Training, with checkpoints and the writing of sharded tensors. This header needs nlohmann-json.
#pragma once

#include "typeshard/train.hpp"

#include "typeshard/io/export.hpp"
#include "typeshard/train/checkpoint/checkpoint.hpp"
