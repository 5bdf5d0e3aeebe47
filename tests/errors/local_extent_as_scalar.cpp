// Dividing a whole tensor by the size of one rank's piece
// error: typeshard: a Local extent differs between ranks
// shows: op::divide
#include "prelude.hpp"

void example(const Floats<Shape<3>, Shard<0>>& x) {
#ifdef MISTAKE
  item(sum(x) / x.local().extent<0>());
#else
  item(sum(x) / x.extent<0>());
#endif
}
