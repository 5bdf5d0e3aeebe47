// The whole tensor is given as a rank's piece
// Taking the whole input for each rank's piece multiplies the split dimension by the number of ranks.
// error: typeshard: a whole tensor was given where
// shows: op::from_local
#include "prelude.hpp"

void example(const Line& mesh, const float* data) {
  const Shape<64, 16, 1024> shape;
#ifdef MISTAKE
  from_local<Shard<1>>(mesh, shape, View{data, shape});
#else
  distribute<Shard<1>>(mesh, View{data, shape});
#endif
}
