// A replicated KV cache meets heads that are split
// Each rank would write only its own heads, and the replicas would differ.
// error: typeshard: the KV cache is not split as the batch and the KV heads are
// shows: op::cached_attention
// shows: axis<tp>
#include <typeshard/transformer.hpp>

#include "prelude.hpp"

void example(const Floats<Shape<1, 1, 2, 3, 4>, Shard<2>>& q, const Floats<Shape<1, 1, 2, 4>, Shard<2>>& kv) {
#ifdef MISTAKE
  KvCache<float, Line, Replicate> cache(q.mesh(), Shape<1, 64, 2, 4>{});
  attention(q, kv, kv, cache);
#else
  KvCache<float, Line, Shard<2>> cache(q.mesh(), Shape<1, 64, 2, 4>{});
  attention(q, kv, kv, cache);
#endif
}
