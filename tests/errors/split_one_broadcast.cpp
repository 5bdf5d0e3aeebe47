// A split dimension of extent 1 is broadcast
// Only the first rank holds the one row.
// error: typeshard: the operands' extents differ
// shows: op::add
// shows: dimension<0>
// shows: extent<1>
// shows: other_extent<4>
#include "prelude.hpp"

void example(const Floats<Shape<4, 8>, Shard<0>>& x, const Floats<Shape<1, 8>, Shard<0>>& row) {
#ifdef MISTAKE
  const auto y = x + row;
#else
  const auto y = x + redistribute<tp, Replicate>(row);
#endif
}
