// An operation names a dimension that is not there
// error: typeshard: the tensor has no such dimension
// shows: op::softmax<2>
// shows: dimension<2>
// shows: dimensions<2>
#include "prelude.hpp"

void example(const Floats<Shape<4, 8>, Shard<0>>& x) {
#ifdef MISTAKE
  softmax<2>(x);
#else
  softmax<-1>(x);
#endif
}
