// A struct is Partial
// error: typeshard: Partial<Sum> needs numbers
// shows: Opaque<12>
#include "prelude.hpp"

struct Point {
  float x, y, z;
};

void example(const Line& mesh) {
#ifdef MISTAKE
  to_vector(zeros<Point, Partial<>>(mesh, Shape<4>{}));
#else
  to_vector(zeros<float, Partial<>>(mesh, Shape<4, 3>{}));
#endif
}
