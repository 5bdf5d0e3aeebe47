// An expert's features do not make whole blocks
// error: typeshard: the features do not make whole blocks
// shows: op::expert_layer
// shows: extent<48>
// shows: expected<32>
#include <typeshard/experts.hpp>

#include "prelude.hpp"

void example(const Line& mesh) {
#ifdef MISTAKE
  const SharedExpert<float, 16, 48, Line, tp, Interleaved<32>> expert(mesh, {}, Key{1});
#else
  const SharedExpert<float, 16, 48, Line, tp, Interleaved<16>> expert(mesh, {}, Key{1});
#endif
}
