// A layer is given the wrong number of features
// error: typeshard: the operands' extents differ
// shows: extent<8>
// shows: other_extent<6>
#include "prelude.hpp"

void example(const GeluMlp<float, 8, 16, Line, tp>& mlp, const Floats<Shape<4, 6>, Shard<0>>& x) {
#ifdef MISTAKE
  mlp(x);
#else
  mlp(concat<1>(x, slice<1>(x, 0, Global<2>{})));
#endif
}
