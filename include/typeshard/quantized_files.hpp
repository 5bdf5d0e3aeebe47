// quantized.hpp, gguf.hpp and safetensors.hpp, and with them the loading of quantised weights.
#pragma once

#include "typeshard/quantized.hpp"

#include "typeshard/gguf.hpp"
#include "typeshard/quant/load.hpp"
#include "typeshard/safetensors.hpp"
