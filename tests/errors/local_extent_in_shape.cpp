// A local extent is used in a global shape
// error: typeshard: a Local extent was given where
// shows: Local<4>
#include "prelude.hpp"

void example(const Floats<Shape<8>, Shard<0>>& x) {
#ifdef MISTAKE
  zeros<float, Shard<0>>(x.mesh(), Shape<dyn>{x.local().extent<0>()});
#else
  zeros<float, Shard<0>>(x.mesh(), Shape<dyn>{x.extent<0>()});
#endif
}
