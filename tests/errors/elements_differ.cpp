// Tensors of different element types are added
// error: typeshard: the operands have different element types
// shows: op::add
// shows: element<float>
// shows: other_element<bf16>
#include "prelude.hpp"

void example(const Floats<Shape<8>, Shard<0>>& a, const Tensor<bf16, Shape<8>, Line, Shard<0>>& b) {
#ifdef MISTAKE
  const auto y = a + b;
#else
  const auto y = a + cast<float>(b);
#endif
}
