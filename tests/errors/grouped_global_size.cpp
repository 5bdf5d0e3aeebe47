// A rank-local layer is declared with a global size
// FC1 then has TP times too many outputs for FC2.
// error: typeshard: a rank-local layer takes Local
// shows: op::grouped_features
// shows: Global<16>
#include <typeshard/experts.hpp>

#include "prelude.hpp"

void example(const Line& mesh) {
  [[maybe_unused]] const Local<4> ffn = local_extent<tp>(mesh, Global<8>{});
#ifdef MISTAKE
  const GroupedLinear<float, 16, 16> fc1(mesh, 1, Global<16>{}, Local<16>{});
#else
  const GroupedLinear<float, 8, 16> fc1(mesh, 1, gate_and_up(ffn), Local<16>{});
#endif
}
