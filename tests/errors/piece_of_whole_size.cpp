// A piece has the size of the whole tensor
// Calling a buffer local does not make it a piece. Where an axis has no static size, or the pieces are uneven,
// `local` is the largest that a piece can be.
// error: typeshard: the local data is not the size
// shows: op::from_local
// shows: dimension<1>
// shows: global<8>
// shows: local<4>
// shows: given<8>
#include "prelude.hpp"

void example(const Line& mesh, const float* data) {
#ifdef MISTAKE
  from_local<Shard<1>>(mesh, Shape<2, 8, 4>{}, View{data, LocalShape<2, 8, 4>{}});
#else
  from_local<Shard<1>>(mesh, Shape<2, 8, 4>{}, View{data, LocalShape<2, 4, 4>{}});
#endif
}
