// Operands are on meshes of different types
// error: typeshard: the operands are on different meshes
// shows: op::add
#include "prelude.hpp"

void example(const Floats<Shape<8>, Shard<0>>& a, const Tensor<float, Shape<8>, Grid, Replicate, Shard<0>>& b) {
#ifdef MISTAKE
  const auto y = a + b;
#else
  const auto y = a + redistribute<Shard<0>>(b, a.mesh());
#endif
}
