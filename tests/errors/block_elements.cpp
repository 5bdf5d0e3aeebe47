// A tensor of doubles is quantised
// MXFP8 rounds from the types that are computed in fp32.
// error: typeshard: a quantised tensor is made from, and decoded to, float, bf16 or f16
// shows: element<double>
#include <typeshard/mxfp8.hpp>

#include "prelude.hpp"

void example(const Tensor<double, Shape<8, 32>, Line, Shard<0>>& w) {
#ifdef MISTAKE
  quantize(w);
#else
  quantize(cast<float>(w));
#endif
}
