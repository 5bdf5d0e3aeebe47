// One rank's piece is passed on as the whole tensor
// Every rank would take its own experts for all of them.
// error: typeshard: one rank's piece was given where
// shows: op::distribute
#include "prelude.hpp"

void example(const Floats<Shape<128, 4>, Shard<0>>& experts) {
#ifdef MISTAKE
  distribute<Replicate>(experts.mesh(), experts.local());
#else
  redistribute<Replicate>(experts);
#endif
}
