// A Partial bias is added to a whole product
// error: typeshard: a bias may be Partial only
// shows: op::linear
// shows: axis<tp>
#include "prelude.hpp"

void example(const Floats<Shape<4, 4>, Replicate>& x, const Floats<Shape<4>, Partial<>>& bias) {
#ifdef MISTAKE
  linear(x, x, bias);
#else
  const auto y = linear(x, x) + bias;
#endif
}
