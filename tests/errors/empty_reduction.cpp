// The maximum of no elements is taken
// error: typeshard: a dimension of no elements has no largest
// shows: op::max<1>
// shows: dimension<1>
#include "prelude.hpp"

void example(const Floats<Shape<4, 0>, Replicate>& x) {
#ifdef MISTAKE
  max<1>(x);
#else
  max<0>(x);
#endif
}
