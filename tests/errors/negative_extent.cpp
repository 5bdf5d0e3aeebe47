// A static extent is negative
// error: typeshard: a size cannot be negative; write
#include "prelude.hpp"

void example(const Line& mesh) {
#ifdef MISTAKE
  relu(zeros<float, Shard<0>>(mesh, Shape<4, -2>{}));
#else
  relu(zeros<float, Shard<0>>(mesh, Shape<4, dyn>{2}));
#endif
}
