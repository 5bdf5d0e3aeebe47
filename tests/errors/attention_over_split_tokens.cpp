// Attention over a sequence that is split
// Each rank's queries would see only that rank's keys.
// error: typeshard: a query needs the keys of other ranks
// shows: op::attention
// shows: axis<tp>
#include <typeshard/transformer.hpp>

#include "prelude.hpp"

using Queries = Floats<Shape<1, 8, 2, 3, 4>, Shard<1>>;
using Keys = Floats<Shape<1, 8, 2, 4>, Shard<1>>;

void example(const Queries& q, const Keys& k, const Keys& v, [[maybe_unused]] const AttentionMask& mask) {
#ifdef MISTAKE
  attention(q, k, v);
#else
  ring_attention(q, k, v, mask);
#endif
}
