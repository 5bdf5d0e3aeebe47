// A mesh has no device
// error: typeshard: a mesh type starts with its device
// shows: Mesh<dp, tp>
#include "prelude.hpp"

void example() {
#ifdef MISTAKE
  launch<Mesh<dp, tp>>([](auto mesh) { mesh.rank(); });
#else
  launch<Mesh<Cpu, dp, tp>>([](auto mesh) { mesh.rank(); });
#endif
}
