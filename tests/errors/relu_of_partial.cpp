// A non-linear function is applied to a Partial value
// relu(3) + relu(-2) is 3, but relu(3 - 2) is 1.
// error: typeshard: this operation is not linear
// shows: op::relu
// shows: axis<tp>
// shows: placement<Partial<
#include "prelude.hpp"

void example(const Floats<Shape<4, 8>, Partial<>>& x) {
#ifdef MISTAKE
  relu(x);
#else
  relu(redistribute<tp, Replicate>(x));
#endif
}
