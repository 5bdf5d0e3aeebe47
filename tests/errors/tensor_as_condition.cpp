// A tensor as a condition
// error: typeshard: a tensor is not a number or a truth value
// shows: bool
#include "prelude.hpp"

void example(const Floats<Shape<>, Replicate>& loss) {
#ifdef MISTAKE
  if (loss > 0) return;
#else
  if (item(loss) > 0) return;
#endif
}
