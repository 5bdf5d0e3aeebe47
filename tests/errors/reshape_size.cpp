// A reshape changes the number of elements
// error: typeshard: a reshape keeps the number
// shows: op::reshape
// shows: given<16>
// shows: expected<32>
#include "prelude.hpp"

void example(const Floats<Shape<4, 8>, Shard<0>>& x) {
#ifdef MISTAKE
  reshape(x, Shape<16>{});
#else
  reshape(x, Shape<32>{});
#endif
}
