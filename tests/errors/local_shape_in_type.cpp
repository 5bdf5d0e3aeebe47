// A tensor type is declared with a local shape
// error: typeshard: one rank's piece was given where
// shows: op::declare
#include "prelude.hpp"

void example() {
#ifdef MISTAKE
  const Tensor<float, LocalShape<4>, Line, Shard<0>> x;
#else
  const Tensor<float, Shape<8>, Line, Shard<0>> x;
#endif
}
