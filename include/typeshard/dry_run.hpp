// typeshard.hpp, with `Dry` as a device: it holds no data, and tells what one rank of a mesh of any size would cost.
#pragma once

#include "typeshard/typeshard.hpp"

#include "typeshard/attention/dry.hpp"
#include "typeshard/backend/dry/kernels.hpp"
#include "typeshard/backend/dry/launch.hpp"
#include "typeshard/moe/dry.hpp"
#include "typeshard/quant/dry.hpp"
#include "typeshard/quant/mxfp8/dry.hpp"
#include "typeshard/train/optim/dry.hpp"
