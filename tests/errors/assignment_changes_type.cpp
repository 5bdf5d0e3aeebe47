// A compound assignment would change the type
// A replicated value plus a pending sum is a pending sum.
// error: typeshard: a compound assignment keeps
// shows: op::assign<op::add>
// shows: axis<tp>
// shows: other_placement<Partial<
#include "prelude.hpp"

void example(Floats<Shape<4, 8>, Replicate>& x, const Floats<Shape<4, 8>, Partial<>>& y) {
#ifdef MISTAKE
  x += y;
#else
  x += redistribute<tp, Replicate>(y);
#endif
}
