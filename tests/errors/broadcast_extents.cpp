// The extents that broadcasting lines up differ
// error: typeshard: broadcasting lines operands up at their last dimension, and
// shows: op::divide
// shows: extent<7>
// shows: other_extent<5>
#include "prelude.hpp"

void example(const Floats<Shape<7, 5>, Replicate>& x) {
#ifdef MISTAKE
  const auto y = x / sum<1>(x);
#else
  const auto y = x / unsqueeze<1>(sum<1>(x));
#endif
}
