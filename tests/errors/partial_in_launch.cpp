// A reduction is forgotten inside a generic lambda
// error: typeshard: this operation is not linear
// shows: op::silu
// shows: axis<flex>
#include "prelude.hpp"

void example() {
  launch<Mesh<Cpu, dp, flex>>({2, 3}, [](auto mesh) {
    const auto x = normal<float, Shard<0>, Shard<1>>(mesh, Shape<4, 8>{}, Key{0});
#ifdef MISTAKE
    silu(sum<1>(x));
#else
silu(redistribute<flex, Replicate>(sum<1>(x)));
#endif
  });
}
