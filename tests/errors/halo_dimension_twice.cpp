// A halo names one dimension twice
// error: typeshard: a dimension is named twice
#include "prelude.hpp"

void example(const Floats<Shape<8>, Shard<0>>& x) {
#ifdef MISTAKE
  const auto y = with_halo<0, -1>(x, 1, 1, Boundary::zero);
#else
  const auto y = with_halo<0>(x, 1, 1, Boundary::zero);
#endif
}
