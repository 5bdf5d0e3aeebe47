// Ids are floating-point
// error: typeshard: ids, targets and conditions
// shows: op::embedding
// shows: element<float>
#include "prelude.hpp"

void example(const Floats<Shape<10, 4>, Shard<0>>& table, const Floats<Shape<3>, Replicate>& ids) {
#ifdef MISTAKE
  embedding(table, ids);
#else
  embedding(table, cast<Index>(ids));
#endif
}
