// A user's kernel returns its result
// error: typeshard: the operation's kernel cannot be called
// shows: op::custom<Returning>
// shows: expected<2>
#include "prelude.hpp"

struct Returning {
  static constexpr Signature signature{"rk->rk"};
  static auto kernel(auto x) { return x; }
};

struct Writing {
  static constexpr Signature signature{"rk->rk"};
  static void kernel(auto /*out*/, auto /*x*/) {}
};

void example(const Floats<Shape<4, 8>, Shard<0>>& x) {
#ifdef MISTAKE
  apply_op(Returning{}, x);
#else
  apply_op(Writing{}, x);
#endif
}
