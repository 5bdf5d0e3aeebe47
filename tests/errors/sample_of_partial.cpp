// Tokens are drawn from logits that are still a pending sum
// error: typeshard: this operation is not linear
// shows: op::sample
// shows: axis<tp>
#include <typeshard/transformer.hpp>

#include "prelude.hpp"

void example(const Floats<Shape<1, 50>, Partial<>>& logits) {
#ifdef MISTAKE
  sample(logits);
#else
  sample(redistribute<tp, Shard<1>>(logits));
#endif
}
