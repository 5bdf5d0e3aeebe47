// redistribute_into is given tensors of different shapes
// error: typeshard: the operands' extents differ
// shows: op::redistribute_into
// shows: extent<4>
// shows: other_extent<8>
#include "prelude.hpp"

void example(const Floats<Shape<8>, Shard<0>>& x) {
#ifdef MISTAKE
  redistribute_into(zeros<float, Replicate>(x.mesh(), Shape<4>{}), x);
#else
  redistribute_into(zeros<float, Replicate>(x.mesh(), x.shape()), x);
#endif
}
