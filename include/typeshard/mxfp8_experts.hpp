// mxfp8.hpp and experts.hpp, and with them grouped layers and experts in MXFP8.
#pragma once

#include "typeshard/mxfp8.hpp"

#include "typeshard/experts.hpp"
#include "typeshard/quant/mxfp8/layers.hpp"
