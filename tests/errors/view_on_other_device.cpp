// A tensor borrows memory of another device
// error: typeshard: the operands are on different devices
// shows: op::borrow
// shows: Gpu
#include "prelude.hpp"

void example(const Line& mesh, float* data) {
#ifdef MISTAKE
  borrow<Shard<0>>(mesh, Shape<8>{}, View<float, LocalShape<4>, Gpu>{data, {}});
#else
  borrow<Shard<0>>(mesh, Shape<8>{}, View<float, LocalShape<4>, Cpu>{data, {}});
#endif
}
