// The terms of a sum are quantised
// The sum of the rounded terms is not the rounded sum.
// error: typeshard: a quantised tensor cannot be Partial
// shows: op::quantize
// shows: axis<tp>
#include <typeshard/mxfp8.hpp>

#include "prelude.hpp"

void example(const Floats<Shape<4, 2, 32>, Partial<>>& y) {
#ifdef MISTAKE
  quantize(y);
#else
  quantize(redistribute<Shard<0>>(y));
#endif
}
