// Arithmetic is done on a pending maximum
// error: typeshard: Partial<Max> and Partial<Min> admit
// shows: op::subtract
// shows: axis<tp>
// shows: Max
#include "prelude.hpp"

void example(const Floats<Shape<8>, Shard<0>>& x) {
#ifdef MISTAKE
  const auto y = max(x) - 1.0F;
#else
  const auto y = redistribute<tp, Replicate>(max(x)) - 1.0F;
#endif
}
