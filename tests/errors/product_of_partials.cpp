// Two Partial values are multiplied
// error: typeshard: the product of two Partial values
// shows: op::multiply
// shows: axis<tp>
#include "prelude.hpp"

void example(const Floats<Shape<4, 8>, Partial<>>& x) {
#ifdef MISTAKE
  const auto y = x * x;
#else
  const auto y = x * redistribute<tp, Replicate>(x);
#endif
}
