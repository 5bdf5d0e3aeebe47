// A row-parallel output is fed to a column-parallel weight unreduced
// error: typeshard: the operands' placements on this axis
// shows: op::linear
// shows: axis<tp>
// shows: placement<Partial<
#include "prelude.hpp"

void example(const Floats<Shape<4, 8>, Partial<>>& x, const Floats<Shape<6, 8>, Shard<0>>& w) {
#ifdef MISTAKE
  linear(x, w);
#else
  linear(redistribute<tp, Replicate>(x), w);
#endif
}
