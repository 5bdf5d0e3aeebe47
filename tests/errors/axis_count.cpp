// A mesh has no axes
// error: typeshard: a mesh has 1 to 5 axes
// shows: op::mesh
// shows: given<0>
#include "prelude.hpp"

void example() {
#ifdef MISTAKE
  launch<Mesh<Cpu>>([](auto) {});
#else
  launch<Mesh<Cpu, solo>>([](auto) {});
#endif
}
