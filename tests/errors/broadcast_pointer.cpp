// A pointer is broadcast
// error: typeshard: broadcast takes a trivially copyable value
#include "prelude.hpp"

auto example(const Floats<Shape<8>, Shard<0>>& x) {
#ifdef MISTAKE
  return broadcast(x.mesh(), "a request");
#else
  return broadcast(x.mesh(), std::string("a request"));
#endif
}
