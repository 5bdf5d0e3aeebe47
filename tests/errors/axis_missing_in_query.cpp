// A mesh is asked about an axis that it lacks
// error: typeshard: the mesh has no such axis
// shows: op::axes<ep>
#include "prelude.hpp"

void example(const Grid& mesh) {
#ifdef MISTAKE
  mesh.coordinate(ep{});
#else
  mesh.coordinate(tp{});
#endif
}
