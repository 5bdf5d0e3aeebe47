// backward is given a tensor that is not a scalar
// One loss for each row does not say how much each row counts.
// error: typeshard: backward starts from a scalar
// shows: op::backward
// shows: dimensions<1>
#include "prelude.hpp"

void example(const Floats<Shape<4>, Shard<0>>& losses) {
#ifdef MISTAKE
  backward(losses);
#else
  backward(mean(losses));
#endif
}
