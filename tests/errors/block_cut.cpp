// A tensor is split inside its MXFP8 blocks
// The two halves of a block would each get a scale of their own, so the bytes would depend on the mesh.
// error: typeshard: this split would cut an MXFP8 block of 32 values apart
// shows: op::quantize
// shows: axis<tp>
#include <typeshard/mxfp8.hpp>

#include "prelude.hpp"

void example(const Floats<Shape<8, 3, 32>, Shard<2>>& w) {
#ifdef MISTAKE
  quantize(w);
#else
  quantize(redistribute<Shard<1>>(w));
#endif
}
