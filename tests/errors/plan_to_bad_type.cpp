// A plan names a tensor type that cannot exist
// error: typeshard: Shard<Dim> names a dimension
// shows: dimension<1>
#include "prelude.hpp"

void example() {
#ifdef MISTAKE
  static_assert(plan<Floats<Shape<8>, Replicate>, Floats<Shape<8>, Shard<1>>>.bytes_received(0) == 0);
#else
  static_assert(plan<Floats<Shape<8>, Replicate>, Floats<Shape<8>, Shard<0>>>.bytes_received(0) == 0);
#endif
}
