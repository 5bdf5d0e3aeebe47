// Query heads are not grouped by their KV head
// With heads as one dimension, a split could part a query head from its keys.
// error: typeshard: attention takes q [batch, tokens, kv_heads, group, head_dim]
// shows: op::attention
// shows: expected<5>
#include <typeshard/transformer.hpp>

#include "prelude.hpp"

void example(const Floats<Shape<1, 8, 6, 4>, Shard<2>>& q, const Floats<Shape<1, 8, 2, 4>, Shard<2>>& kv) {
#ifdef MISTAKE
  attention(q, kv, kv);
#else
  attention(reshape(q, Shape<1, 8, 2, 3, 4>{}), kv, kv);
#endif
}
