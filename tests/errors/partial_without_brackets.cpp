// `Partial` lacks its brackets
// error: typeshard: placements are template arguments
#include "prelude.hpp"

void example(const Floats<Shape<4, 8>, Shard<0>>& x) {
#ifdef MISTAKE
  redistribute<tp, Partial>(x);
#else
  redistribute<tp, Partial<>>(x);
#endif
}
