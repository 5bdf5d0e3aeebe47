// There are fewer placements than axes
// error: typeshard: a tensor has one placement for each
// shows: op::redistribute
// shows: given<1>
// shows: expected<2>
#include "prelude.hpp"

void example(const Tensor<float, Shape<4, 8>, Grid, Shard<0>, Shard<1>>& x) {
#ifdef MISTAKE
  redistribute<Replicate>(x);
#else
  redistribute<Replicate, Replicate>(x);
#endif
}
