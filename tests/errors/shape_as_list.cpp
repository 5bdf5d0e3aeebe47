// A list of sizes stands for a shape
// error: typeshard: the second argument is the whole
#include "prelude.hpp"

void example(const Line& mesh) {
#ifdef MISTAKE
  zeros<float, Shard<0>>(mesh, {4, 8});
#else
  zeros<float, Shard<0>>(mesh, Shape<4, 8>{});
#endif
}
