// GGUF files: their metadata and their tensors. This header needs nlohmann-json.
#pragma once

#include "typeshard/io/gguf.hpp"
#include "typeshard/io/load_into.hpp"
#include "typeshard/sharding.hpp"
