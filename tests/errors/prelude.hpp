// The axes, meshes and shorthands that the mistakes in this folder share.
#pragma once

#include <typeshard/typeshard.hpp>

using namespace typeshard;

struct dp : Axis<"dp", 2> {};
struct tp : Axis<"tp", 2> {};
struct ep : Axis<"ep", 4> {};
struct solo : Axis<"solo", 1> {};
struct flex : Axis<"flex"> {};

using Line = Mesh<Cpu, tp>;
using Grid = Mesh<Cpu, dp, tp>;

// A float tensor on Line.
template <class S, class Placement>
using Floats = Tensor<float, S, Line, Placement>;

// A second device, as Cuda is. It has no back end, which these programs never reach.
struct Gpu {
  static constexpr const char* device_name = "gpu";
};
