// A list of placements names an axis twice
// In a dictionary, the second entry would silently replace the first.
// error: typeshard: an axis is named twice
// shows: op::redistribute
// shows: axis<tp>
#include "prelude.hpp"

void example(const Tensor<float, Shape<4, 8>, Grid, Shard<0>, Shard<1>>& x) {
#ifdef MISTAKE
  redistribute<On<tp, Replicate>, On<tp, Shard<0>>>(x);
#else
  redistribute<On<dp, Replicate>, On<tp, Shard<0>>>(x);
#endif
}
