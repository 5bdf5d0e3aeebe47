// A LocalTensor is added to a Tensor
// error: typeshard: a LocalTensor and a Tensor
// shows: op::add
#include "prelude.hpp"

void example(const Floats<Shape<8>, Shard<0>>& x, const LocalTensor<float, LocalShape<4>>& own) {
#ifdef MISTAKE
  const auto y = x + own;
#else
  const auto y = x + from_local<Shard<0>>(x.mesh(), x.shape(), own);
#endif
}
