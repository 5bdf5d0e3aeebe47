// Tensor parallelism cuts an MXFP8 expert's features inside a block
// 96 features in halves give each of two ranks 48. Interleaved, they are split as 2 blocks and 1.
// error: typeshard: this split would cut an MXFP8 block of 32 values apart
// shows: axis<tp>
// shows: local<48>
#include <typeshard/mxfp8_experts.hpp>

#include "prelude.hpp"

void example(const Line& mesh, const Floats<Shape<4, 64>, Replicate>& x) {
#ifdef MISTAKE
  SharedExpert<float, 64, 96, Line, tp, Halves, Fused, Mxfp8<>>(mesh, {}, Key{1})(x);
#else
  SharedExpert<float, 64, 96, Line, tp, Interleaved<32>, Fused, Mxfp8<>>(mesh, {}, Key{1})(x);
#endif
}
