// An attention layer is given tokens without a batch
// error: typeshard: an attention layer takes x [batch, tokens, hidden]
// shows: op::self_attention<tp>
// shows: dimensions<2>
#include <typeshard/transformer.hpp>

#include "prelude.hpp"

void example(const SelfAttention<float, 8, Line, tp>& layer, const Floats<Shape<5, 8>, Replicate>& x) {
#ifdef MISTAKE
  layer(x);
#else
  layer(reshape(x, Shape<1, 5, 8>{}));
#endif
}
