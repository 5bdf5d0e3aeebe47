// Targets have as many dimensions as the logits
// error: typeshard: an operand has the wrong number
// shows: op::cross_entropy
// shows: dimensions<2>
// shows: expected<3>
#include "prelude.hpp"

void example(const Floats<Shape<4, 10>, Shard<1>>& logits, const Tensor<Index, Shape<4, 1>, Line, Replicate>& targets) {
#ifdef MISTAKE
  cross_entropy(logits, targets);
#else
  cross_entropy(logits, reshape(targets, Shape<4>{}));
#endif
}
