// The value of a tensor of several elements
// error: typeshard: item takes a tensor of one element
// shows: op::item
// shows: given<4>
#include "prelude.hpp"

void example(const Floats<Shape<4>, Shard<0>>& losses) {
#ifdef MISTAKE
  item(losses);
#else
  item(mean(losses));
#endif
}
