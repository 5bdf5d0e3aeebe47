// An extent that is not there is asked for
// error: typeshard: the tensor has no such extent
// shows: op::extent<2>
// shows: dimensions<2>
#include "prelude.hpp"

void example(const Floats<Shape<4, 8>, Shard<0>>& x) {
#ifdef MISTAKE
  x.extent<2>();
#else
  x.extent<1>();
#endif
}
