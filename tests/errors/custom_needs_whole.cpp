// A user's operation is given a split dimension that it needs whole
// error: typeshard: this operation needs the dimension whole
// shows: op::custom<Scan>
// shows: axis<tp>
#include "prelude.hpp"

struct Scan {
  static constexpr Signature signature{"rK->rK"};
  static void kernel(auto /*out*/, auto /*x*/) {}
};

void example(const Floats<Shape<4, 8>, Shard<1>>& x) {
#ifdef MISTAKE
  apply_op(Scan{}, x);
#else
  apply_op(Scan{}, redistribute<tp, Shard<0>>(x));
#endif
}
