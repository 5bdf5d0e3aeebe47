// A shape has seven dimensions
// error: typeshard: a tensor has at most 6 dimensions; merge
#include "prelude.hpp"

void example(const Line& mesh) {
#ifdef MISTAKE
  relu(zeros<float, Shard<6>>(mesh, Shape<2, 2, 2, 2, 2, 2, 2>{}));
#else
  relu(zeros<float, Shard<5>>(mesh, Shape<4, 2, 2, 2, 2, 2>{}));
#endif
}
