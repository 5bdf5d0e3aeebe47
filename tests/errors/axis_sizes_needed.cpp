// A mesh of run-time size is launched without one
// error: typeshard: an axis has no static size
// shows: op::launch
// shows: axis<any>
#include "prelude.hpp"

void example() {
#ifdef MISTAKE
  launch<Mesh<Cpu, dp, any>>([](auto) {});
#else
  launch<Mesh<Cpu, dp, any>>({2, 4}, [](auto) {});
#endif
}
