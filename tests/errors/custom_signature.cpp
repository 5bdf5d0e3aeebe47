// A user's operation has a malformed signature
// error: typeshard: the operation's signature is malformed
// shows: op::custom<Misspelt>
#include "prelude.hpp"

struct Copy {
  static constexpr Signature signature{"rk->rk"};
  static void kernel(auto /*out*/, auto /*x*/) {}
};

struct Misspelt : Copy {
  static constexpr Signature signature{"rk->rn"};
};

void example(const Floats<Shape<4, 8>, Shard<0>>& x) {
#ifdef MISTAKE
  apply_op(Misspelt{}, x);
#else
  apply_op(Copy{}, x);
#endif
}
