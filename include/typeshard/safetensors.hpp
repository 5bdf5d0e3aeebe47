// Safetensors files, and the JSON settings that come with them. This header needs nlohmann-json.
#pragma once

#include "typeshard/io/config.hpp"
#include "typeshard/io/load_into.hpp"
#include "typeshard/io/safetensors.hpp"
#include "typeshard/sharding.hpp"
