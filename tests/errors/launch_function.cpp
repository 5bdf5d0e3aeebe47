// The launched function does not take the mesh
// error: typeshard: launch calls its function
#include "prelude.hpp"

void example() {
#ifdef MISTAKE
  launch<Line>([](int /*rank*/) {});
#else
  launch<Line>([](auto mesh) { mesh.rank(); });
#endif
}
