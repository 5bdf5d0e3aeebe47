// Operands are split along different dimensions
// error: typeshard: the operands' placements on this axis
// shows: op::add
// shows: axis<tp>
// shows: placement<Shard<0
// shows: other_placement<Shard<1
#include "prelude.hpp"

void example(const Floats<Shape<4, 8>, Shard<0>>& a, const Floats<Shape<4, 8>, Shard<1>>& b) {
#ifdef MISTAKE
  const auto y = a + b;
#else
  const auto y = a + redistribute<tp, Shard<0>>(b);
#endif
}
