// More winners are asked for than there are elements
// error: typeshard: the range does not lie within
// shows: op::top_k<1>
// shows: extent<8>
// shows: given<9>
#include "prelude.hpp"

void example(const Floats<Shape<4, 8>, Shard<0>>& x) {
#ifdef MISTAKE
  top_k<1>(x, Global<9>{});
#else
  top_k<1>(x, Global<8>{});
#endif
}
