// Shard names a dimension that is not there
// error: typeshard: Shard<Dim> names a dimension
// shows: op::normal
// shows: axis<tp>
// shows: dimension<2>
// shows: dimensions<2>
#include "prelude.hpp"

void example(const Line& mesh) {
#ifdef MISTAKE
  normal<float, Shard<2>>(mesh, Shape<4, 8>{}, Key{0});
#else
  normal<float, Shard<1>>(mesh, Shape<4, 8>{}, Key{0});
#endif
}
