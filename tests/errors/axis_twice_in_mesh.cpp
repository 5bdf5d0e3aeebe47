// A mesh has an axis twice
// error: typeshard: an axis is named twice
// shows: op::mesh
// shows: axis<tp>
#include "prelude.hpp"

void example() {
#ifdef MISTAKE
  launch<Mesh<Cpu, tp, tp>>([](auto mesh) { zeros<float, Shard<0>, Replicate>(mesh, Shape<4>{}); });
#else
  launch<Mesh<Cpu, dp, tp>>([](auto mesh) { zeros<float, Shard<0>, Replicate>(mesh, Shape<4>{}); });
#endif
}
