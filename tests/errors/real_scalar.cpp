// Integers are multiplied by a floating-point scalar
// error: typeshard: a floating-point scalar would be
// shows: op::multiply
// shows: element<
#include "prelude.hpp"

void example(const Tensor<int, Shape<8>, Line, Shard<0>>& counts) {
#ifdef MISTAKE
  const auto y = counts * 0.5;
#else
  const auto y = cast<float>(counts) * 0.5;
#endif
}
