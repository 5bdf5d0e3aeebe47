// Placements by position and by name are mixed
// error: typeshard: a list of placements holds only
// shows: op::redistribute
#include "prelude.hpp"

void example(const Tensor<float, Shape<4, 8>, Grid, Shard<0>, Shard<1>>& x) {
#ifdef MISTAKE
  redistribute<Replicate, On<tp, Replicate>>(x);
#else
  redistribute<On<dp, Replicate>, On<tp, Replicate>>(x);
#endif
}
