// A tensor type has more placements than its mesh has axes
// error: typeshard: a tensor has one placement for each
// shows: op::declare
// shows: given<2>
// shows: expected<1>
#include "prelude.hpp"

void example() {
#ifdef MISTAKE
  const Tensor<float, Shape<4, 8>, Line, Shard<0>, Replicate> x;
  relu(x);
#else
  const Tensor<float, Shape<4, 8>, Line, Shard<0>> x;
  relu(x);
#endif
}
