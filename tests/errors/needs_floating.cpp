// The mean of integers is taken
// error: typeshard: this operation is for floating-point
// shows: op::mean
// shows: element<
#include "prelude.hpp"

void example(const Tensor<int, Shape<8>, Line, Shard<0>>& counts) {
#ifdef MISTAKE
  mean(counts);
#else
  mean(cast<float>(counts));
#endif
}
