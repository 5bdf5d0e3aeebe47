// A sequence-parallel input meets a column-parallel weight
// Each rank would multiply its own tokens by its own outputs only. The all-gather in between is missing.
// error: typeshard: the operands' placements on this axis
// shows: op::linear
// shows: axis<tp>
// shows: placement<Shard<1
// shows: other_placement<Shard<0
#include "prelude.hpp"

void example(const Floats<Shape<64, 16, 1024>, Shard<1>>& x, const Floats<Shape<12, 1024>, Shard<0>>& w,
             const Floats<Shape<11, 12>, Shard<1>>& v) {
#ifdef MISTAKE
  to_vector(linear(relu(linear(x, w)), v));
#else
  to_vector(linear(relu(linear(redistribute<tp, Replicate>(x), w)), v));
#endif
}
