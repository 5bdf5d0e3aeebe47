// A mesh of run-time size is launched without one
// error: typeshard: an axis has no static size
// shows: op::launch
// shows: axis<flex>
#include "prelude.hpp"

void example() {
#ifdef MISTAKE
  launch<Mesh<Cpu, dp, flex>>([](auto) {});
#else
  launch<Mesh<Cpu, dp, flex>>({2, 4}, [](auto) {});
#endif
}
