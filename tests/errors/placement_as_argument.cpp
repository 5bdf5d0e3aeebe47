// A placement is passed at run time
// error: typeshard: placements are template arguments
#include "prelude.hpp"

void example(const Floats<Shape<4, 8>, Shard<0>>& x) {
#ifdef MISTAKE
  redistribute(x, Replicate{});
#else
  redistribute<Replicate>(x);
#endif
}
