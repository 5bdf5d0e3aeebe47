// One halo is given for two dimensions
// error: typeshard: with_halo takes one Halo for each dimension
#include "prelude.hpp"

void example(const Floats<Shape<8, 4>, Shard<0>>& x) {
#ifdef MISTAKE
  with_halo<0, 1>(x, {Halo{1, 1, Boundary::periodic}});
#else
  with_halo<0, 1>(x, 1, 1, Boundary::periodic);
#endif
}
