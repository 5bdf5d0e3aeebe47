// A value is divided by a Partial one
// error: typeshard: this operation is not linear
// shows: op::divide
// shows: axis<tp>
#include "prelude.hpp"

void example(const Floats<Shape<4, 8>, Partial<>>& x) {
#ifdef MISTAKE
  const auto y = 1.0F / x;
#else
  const auto y = 1.0F / redistribute<tp, Replicate>(x);
#endif
}
