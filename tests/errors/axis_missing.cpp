// redistribute names an axis that the mesh lacks
// error: typeshard: the mesh has no such axis
// shows: op::redistribute<ep
#include "prelude.hpp"

void example(const Floats<Shape<4, 8>, Shard<0>>& x) {
#ifdef MISTAKE
  redistribute<ep, Replicate>(x);
#else
  redistribute<tp, Replicate>(x);
#endif
}
