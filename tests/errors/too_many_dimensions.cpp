// A result would have seven dimensions
// error: typeshard: a tensor has at most 6 dimensions and
// shows: op::linear
// shows: dimensions<7>
#include "prelude.hpp"

void example(const Floats<Shape<2, 2, 2, 2, 2, 8>, Replicate>& x, const Floats<Shape<3, 4, 8>, Replicate>& w) {
#ifdef MISTAKE
  linear(x, w);
#else
  linear(x, reshape(w, Shape<12, 8>{}));
#endif
}
