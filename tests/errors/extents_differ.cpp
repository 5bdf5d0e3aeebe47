// The contracted extents differ
// error: typeshard: the operands' extents differ
// shows: op::linear
// shows: dimension<1>
// shows: extent<4>
// shows: other_extent<8>
#include "prelude.hpp"

void example(const Floats<Shape<3, 8>, Replicate>& x, const Floats<Shape<8, 4>, Replicate>& w) {
#ifdef MISTAKE
  linear(x, w);
#else
  matmul(x, w);
#endif
}
