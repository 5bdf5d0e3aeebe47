// typeshard.hpp, and with it what language models are made of: attention, RoPE, their layers, and sampling.
#pragma once

// These two first, so that compilers print the shortest chain of includes above an error.
#include "typeshard/sharding/errors.hpp"

#include "typeshard/ops/op.hpp"

#include "typeshard/attention/attention.hpp"
#include "typeshard/attention/paged_cache.hpp"
#include "typeshard/attention/self_attention.hpp"
#include "typeshard/nn/embedding.hpp"
#include "typeshard/nn/norm.hpp"
#include "typeshard/ops/sample.hpp"
#include "typeshard/typeshard.hpp"
