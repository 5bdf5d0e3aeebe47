// A global extent is used in a local shape
// error: typeshard: a Global extent was given where
// shows: Global<8>
#include "prelude.hpp"

void example(const Floats<Shape<8>, Shard<0>>& x, float* data) {
#ifdef MISTAKE
  from_local<Shard<0>>(x.mesh(), x.shape(), View{data, LocalShape<dyn>{x.extent<0>()}});
#else
  from_local<Shard<0>>(x.mesh(), x.shape(), View{data, LocalShape<dyn>{x.local().extent<0>()}});
#endif
}
