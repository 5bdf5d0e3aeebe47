// A layer is given the wrong number of features inside a generic lambda
// error: typeshard: the operands' extents differ
// shows: extent<8>
// shows: other_extent<6>
#include "prelude.hpp"

void example() {
  launch<Grid>([](auto mesh) {
    const GeluMlp<float, 8, 16, Grid, tp> mlp(mesh, Shape<8, 16>{}, Key{0});
#ifdef MISTAKE
    mlp(zeros<float, Shard<0>, Shard<0>>(mesh, Shape<4, 6>{}));
#else
    mlp(zeros<float, Shard<0>, Shard<0>>(mesh, Shape<4, 8>{}));
#endif
  });
}
