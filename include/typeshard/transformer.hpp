// typeshard.hpp, and with it what language models are made of: attention, RoPE, their layers, and sampling.
#pragma once

// These two first, so that compilers print the shortest chain of includes above an error.
#include "typeshard/plan/rules.hpp"

#include "typeshard/ops/perform.hpp"

#include "typeshard/cpu/attention.hpp"
#include "typeshard/cpu/rope.hpp"
#include "typeshard/nn/embedding.hpp"
#include "typeshard/nn/kv_cache.hpp"
#include "typeshard/nn/norm.hpp"
#include "typeshard/nn/self_attention.hpp"
#include "typeshard/ops/attention.hpp"
#include "typeshard/ops/rope.hpp"
#include "typeshard/ops/sample.hpp"
#include "typeshard/typeshard.hpp"
