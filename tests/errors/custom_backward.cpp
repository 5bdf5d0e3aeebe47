// A user's backward lacks the operand
// `expected` is the number of parameters.
// error: typeshard: the operation's backward cannot be called as backward(gradients
// shows: op::custom<Short>
// shows: expected<3>
#include "prelude.hpp"

struct Forward {
  static constexpr Signature signature{"rk->rk"};
  static void kernel(auto /*out*/, auto /*x*/) {}
};

struct Short : Forward {
  static void backward(auto /*dx*/, auto /*dy*/) {}
};

struct Full : Forward {
  static void backward(auto /*dx*/, auto /*dy*/, auto /*x*/) {}
};

void example(const Floats<Shape<4, 8>, Shard<0>>& x) {
#ifdef MISTAKE
  apply_op(Short{}, x);
#else
  apply_op(Full{}, x);
#endif
}
