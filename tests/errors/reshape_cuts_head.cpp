// A reshape would leave part of a head on a rank
// Three heads of four do not split into six and six. Make heads a dimension before splitting.
// error: typeshard: this reshape would move data
// shows: op::reshape
// shows: axis<tp>
#include "prelude.hpp"

void example(const Floats<Shape<12>, Replicate>& x) {
#ifdef MISTAKE
  reshape(redistribute<tp, Shard<0>>(x), Shape<3, 4>{});
#else
  redistribute<tp, Shard<0>>(reshape(x, Shape<3, 4>{}));
#endif
}
