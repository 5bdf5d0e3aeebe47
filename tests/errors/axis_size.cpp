// An axis has no ranks
// error: typeshard: an axis has at least 1 rank
// shows: op::mesh
// shows: given<0>
#include "prelude.hpp"

void example() {
#ifdef MISTAKE
  launch<Mesh<Cpu, Axis<"none", 0>>>([](auto) {});
#else
  launch<Mesh<Cpu, Axis<"one", 1>>>([](auto) {});
#endif
}
