// Random numbers are asked for without a key
// error: typeshard: random numbers come from a Key
#include "prelude.hpp"

void example(const Floats<Shape<4, 8>, Shard<0>>& x) {
#ifdef MISTAKE
  dropout(x, 0.1);
#else
  dropout(x, 0.1, Key{1});
#endif
}
