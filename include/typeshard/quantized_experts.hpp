// quantized.hpp and experts.hpp, and with them shared and routed experts whose weights are quantised.
#pragma once

#include "typeshard/quantized.hpp"

#include "typeshard/experts.hpp"
#include "typeshard/quant/experts.hpp"
