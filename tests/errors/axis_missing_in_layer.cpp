// A layer names an axis that the mesh lacks
// error: typeshard: the mesh has no such axis
// shows: op::axes<ep>
#include "prelude.hpp"

void example(const Floats<Shape<4, 8>, Shard<0>>& x) {
#ifdef MISTAKE
  const ColumnParallelLinear<float, 6, 8, Line, ep> layer(x.mesh(), Shape<6, 8>{}, Key{0});
  layer(x);
#else
  const ColumnParallelLinear<float, 6, 8, Line, tp> layer(x.mesh(), Shape<6, 8>{}, Key{0});
  layer(x);
#endif
}
