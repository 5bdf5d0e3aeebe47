// A Partial value is cast to integers
// 0.5 and 0.5 would each become 0.
// error: typeshard: a narrowing or integer cast
// shows: op::cast<int>
// shows: axis<tp>
// shows: element<float>
#include "prelude.hpp"

void example(const Floats<Shape<4, 8>, Partial<>>& x) {
#ifdef MISTAKE
  cast<int>(x);
#else
  cast<int>(redistribute<tp, Replicate>(x));
#endif
}
