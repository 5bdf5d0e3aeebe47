// A pointer is broadcast
// error: typeshard: broadcast takes a trivially copyable value
#include "prelude.hpp"

void example(const Floats<Shape<8>, Shard<0>>& x) {
#ifdef MISTAKE
  (void)broadcast(x.mesh(), "a request");
#else
  (void)broadcast(x.mesh(), std::string("a request"));
#endif
}
