// An MLP names an axis that the mesh lacks
// error: typeshard: the mesh has no such axis
// shows: op::axes<ep>
#include "prelude.hpp"

void example(const Floats<Shape<4, 8>, Shard<0>>& x) {
#ifdef MISTAKE
  const GeluMlp<float, 8, 16, Line, ep> mlp(x.mesh(), Shape<8, 16>{}, Key{0});
  mlp(x);
#else
  const GeluMlp<float, 8, 16, Line, tp> mlp(x.mesh(), Shape<8, 16>{}, Key{0});
  mlp(x);
#endif
}
