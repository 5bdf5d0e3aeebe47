// A shape is built from the wrong number of extents
// error: typeshard: a shape is built from exactly
// shows: Shape
#include "prelude.hpp"

void example(const Line& mesh) {
#ifdef MISTAKE
  zeros<float, Replicate>(mesh, Shape<64, dyn, 1024>{64, 16});
#else
  zeros<float, Replicate>(mesh, Shape<64, dyn, 1024>{16});
#endif
}
