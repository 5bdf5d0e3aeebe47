// A local extent is split again
// error: typeshard: one rank's piece was given where
// shows: op::local_extent<tp>
// shows: Local<4>
#include "prelude.hpp"

void example(const Floats<Shape<8>, Shard<0>>& x) {
#ifdef MISTAKE
  local_extent<tp>(x.mesh(), x.local().extent<0>());
#else
  local_extent<tp>(x.mesh(), x.extent<0>());
#endif
}
