// The maximum of a Partial sum is taken
// error: typeshard: this operation is not linear
// shows: op::max<1>
// shows: axis<tp>
#include "prelude.hpp"

void example(const Floats<Shape<4, 8>, Partial<>>& x) {
#ifdef MISTAKE
  max<1>(x);
#else
  max<1>(redistribute<tp, Shard<0>>(x));
#endif
}
