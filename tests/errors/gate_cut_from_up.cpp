// Gates are split from their up projections
// error: typeshard: this operation needs the dimension whole
// shows: op::swiglu
// shows: axis<tp>
#include "prelude.hpp"

void example(const Floats<Shape<4, 2, 3>, Shard<1>>& x) {
#ifdef MISTAKE
  swiglu(x);
#else
  swiglu(redistribute<tp, Shard<2>>(x));
#endif
}
