// A user's backward lacks a value that forward saves
// `expected` is the number of parameters.
// error: typeshard: the operation's backward cannot be called as backward(context
// shows: op::custom<Short>
// shows: expected<4>
#include "prelude.hpp"

struct Forward {
  static constexpr Signature signature{"rk->rk"};
  static auto forward(const auto& ctx, auto /*y*/, auto x) { return ctx.save_for_backward(x); }
};

struct Short : Forward {
  static void backward(const auto& /*ctx*/, auto /*dx*/, auto /*dy*/) {}
};

struct Full : Forward {
  static void backward(const auto& /*ctx*/, auto /*dx*/, auto /*dy*/, auto /*x*/) {}
};

void example(const Floats<Shape<4, 8>, Shard<0>>& x) {
#ifdef MISTAKE
  apply_op(Short{}, x);
#else
  apply_op(Full{}, x);
#endif
}
