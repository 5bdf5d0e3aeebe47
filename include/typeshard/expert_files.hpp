// experts.hpp, and with it the reading and writing of experts' weights. This header needs nlohmann-json.
#pragma once

#include "typeshard/experts.hpp"

#include "typeshard/moe/io.hpp"
