// typeshard.hpp, and with it attention, its KV cache and rotary position embeddings.
#pragma once

// These two first, so that compilers print the shortest chain of includes above an error.
#include "typeshard/plan/rules.hpp"

#include "typeshard/ops/perform.hpp"

#include "typeshard/cpu/attention.hpp"
#include "typeshard/cpu/rope.hpp"
#include "typeshard/nn/kv_cache.hpp"
#include "typeshard/ops/attention.hpp"
#include "typeshard/ops/rope.hpp"
#include "typeshard/typeshard.hpp"
