// An operation that the element type lacks
// error: typeshard: the element type lacks this operation
// shows: op::softmax
// shows: element<signed char>
#include "prelude.hpp"

void example(const Tensor<std::int8_t, Shape<4, 8>, Line, Shard<0>>& x) {
#ifdef MISTAKE
  sum(softmax<1>(x));
#else
  sum(softmax<1>(cast<float>(x)));
#endif
}
