// A row-parallel layer is given a split sequence
// error: typeshard: the operands' placements on this axis
// shows: axis<tp>
// shows: placement<Shard<0
#include "prelude.hpp"

void example(const RowParallelLinear<float, 6, 8, Line, tp>& layer, const Floats<Shape<4, 8>, Shard<0>>& x) {
#ifdef MISTAKE
  layer(x);
#else
  layer(redistribute<tp, Shard<1>>(x));
#endif
}
