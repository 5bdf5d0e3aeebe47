// A weight is quantised before its blocks are a dimension
// Nothing would then keep a later split from cutting one.
// error: typeshard: MXFP8 has one scale for each 32 values
// shows: op::quantize
// shows: given<96>
#include <typeshard/mxfp8.hpp>

#include "prelude.hpp"

void example(const Floats<Shape<8, 96>, Shard<0>>& w) {
#ifdef MISTAKE
  quantize(w);
#else
  quantize(reshape(w, Shape<8, 3, 32>{}));
#endif
}
