// typeshard.hpp, and with it `LaunchOptions::reproducible`: the same bits on any mesh.
#pragma once

#include "typeshard/typeshard.hpp"

#include "typeshard/reproducible/mode.hpp"
