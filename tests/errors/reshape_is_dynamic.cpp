// A reshape's placements depend on run-time sizes
// Once they are stated, the call checks at run time that no data moves.
// error: typeshard: the placements after this reshape
// shows: op::reshape
// shows: axis<tp>
#include "prelude.hpp"

void example(const Floats<Shape<dyn, dyn, dyn>, Shard<1>>& x, const Shape<dyn, dyn>& shape) {
#ifdef MISTAKE
  reshape(x, shape);
#else
  reshape<Shard<1>>(x, shape);
#endif
}
