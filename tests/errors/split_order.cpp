// Operands nest their splits in different orders
// Both split dimension 0 by dp and by tp, yet a rank holds different rows of each.
// error: typeshard: the operands split one dimension
// shows: op::multiply
// shows: axis<
// shows: other_axis<
#include "prelude.hpp"

void example(const Tensor<float, Shape<8>, Grid, Shard<0>, Shard<0>>& a,
             const Tensor<float, Shape<8>, Grid, Shard<0, 1>, Shard<0>>& b) {
#ifdef MISTAKE
  const auto y = a * b;
#else
  const auto y = a * redistribute<Shard<0>, Shard<0>>(b);
#endif
}
