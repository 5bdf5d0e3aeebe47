// mxfp8.hpp and safetensors.hpp, and with them the loading and saving of quantised tensors.
#pragma once

#include "typeshard/mxfp8.hpp"

#include "typeshard/quant/mxfp8/io.hpp"
#include "typeshard/safetensors.hpp"
