// A reduction has dropped the dimension to broadcast along
// The maxima of the rows line up with the columns of x.
// error: typeshard: broadcasting lines operands up at their last dimension, so
// shows: op::subtract
// shows: axis<tp>
#include "prelude.hpp"

void example(const Floats<Shape<dyn, 5>, Shard<0>>& x) {
#ifdef MISTAKE
  const auto y = x - max<1>(x);
#else
  const auto y = x - unsqueeze<1>(max<1>(x));
#endif
}
