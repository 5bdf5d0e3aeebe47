// A user's operation has no placement rule
// error: typeshard: an operation of your own is a struct
// shows: op::custom<Bare>
#include "prelude.hpp"

struct Bare {
  static void kernel(auto /*out*/, auto /*x*/) {}
};

struct Ruled : Bare {
  static constexpr Signature signature{"rk->rk"};
};

void example(const Floats<Shape<4, 8>, Shard<0>>& x) {
#ifdef MISTAKE
  apply_op(Bare{}, x);
#else
  apply_op(Ruled{}, x);
#endif
}
