// A reshape would move data
// The columns that a rank holds are scattered over the new rows.
// error: typeshard: this reshape would move data
// shows: op::reshape
// shows: axis<tp>
// shows: placement<Shard<1
#include "prelude.hpp"

void example(const Floats<Shape<12, 8>, Shard<1>>& x) {
#ifdef MISTAKE
  reshape(x, Shape<16, 6>{});
#else
  reshape(redistribute<tp, Shard<0>>(x), Shape<16, 6>{});
#endif
}
