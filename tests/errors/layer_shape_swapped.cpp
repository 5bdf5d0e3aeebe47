// A linear layer is given its inputs first
// error: typeshard: a linear layer is built from
// shows: Shape<8, 16>
// shows: Shape<16, 8>
#include "prelude.hpp"

using Up = ColumnParallelLinear<float, 16, 8, Line, tp>;

void example(const Line& mesh) {
#ifdef MISTAKE
  const Up up(mesh, Shape<8, 16>{}, Key{1});
#else
  const Up up(mesh, Shape<16, 8>{}, Key{1});
#endif
}
