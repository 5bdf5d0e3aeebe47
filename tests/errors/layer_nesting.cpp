// A layer's axis does not split the tokens last
// Gathering them along its axis alone would not give each rank one block.
// error: typeshard: a layer's axis must be the las
// shows: axis<dp>
// shows: other_axis<tp>
#include "prelude.hpp"

void example(const ColumnParallelLinear<float, 6, 8, Grid, dp>& layer,
             const Tensor<float, Shape<4, 8>, Grid, Shard<0>, Shard<0>>& x) {
#ifdef MISTAKE
  layer(x);
#else
  layer(redistribute<Shard<0, 1>, Shard<0>>(x));
#endif
}
