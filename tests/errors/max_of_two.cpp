// `max` is given two operands
// error: typeshard: max and min reduce one tensor
#include "prelude.hpp"

void example(const Floats<Shape<4, 8>, Shard<0>>& x) {
#ifdef MISTAKE
  max(x, 0);
#else
  where(x > 0, x, 0);
#endif
}
