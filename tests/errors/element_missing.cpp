// The element type is left out
// error: typeshard: the first template argument here
// shows: Shard<0
#include "prelude.hpp"

void example(const Line& mesh) {
#ifdef MISTAKE
  relu(normal<Shard<0>>(mesh, Shape<4, 8>{}, Key{1}));
#else
  relu(normal<float, Shard<0>>(mesh, Shape<4, 8>{}, Key{1}));
#endif
}
