// Reading safetensors files. This header needs nlohmann-json.
#pragma once

#include "typeshard/io/safetensors.hpp"
#include "typeshard/sharding.hpp"
