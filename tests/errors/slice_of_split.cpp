// A split dimension is sliced
// The pieces of the result would not be the pieces that the ranks hold.
// error: typeshard: this operation needs the dimension whole
// shows: op::slice<0>
// shows: axis<tp>
#include "prelude.hpp"

void example(const Floats<Shape<8, 4>, Shard<0>>& x) {
#ifdef MISTAKE
  slice<0>(x, 2, 4);
#else
  slice<0>(redistribute<tp, Shard<1>>(x), 2, 4);
#endif
}
