// Pipeline parallelism, with all of training. It needs only the standard library and threads.
#pragma once

#include "typeshard/train.hpp"

#include "typeshard/train/pipeline/pipeline.hpp"
