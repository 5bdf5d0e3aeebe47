// An MXFP8 product has inputs that are not whole blocks
// 48 inputs are a block and a half.
// error: typeshard: the inputs of an MXFP8 product are whole blocks of 32
// shows: given<48>
#include <typeshard/mxfp8.hpp>

#include "prelude.hpp"

void example(const Floats<Shape<4, 48>, Replicate>& x, const Floats<Shape<64, 48>, Shard<0>>& w) {
#ifdef MISTAKE
  linear(x, w, Mxfp8<>{});
#else
  linear(x, w);
#endif
}
