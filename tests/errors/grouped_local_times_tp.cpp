// A rank-local layer is declared with local x TP
// Arithmetic on an extent gives a plain `Index`, which is no `Local`.
// error: typeshard: a rank-local layer takes Local
// shows: op::grouped_features
#include <typeshard/experts.hpp>

#include "prelude.hpp"

void example(const Line& mesh) {
  const Local<4> ffn = local_extent<tp>(mesh, Global<8>{});
#ifdef MISTAKE
  const GroupedLinear<float, dyn, 16> fc1(mesh, 1, gate_and_up(ffn) * mesh.size(tp{}), Local<16>{});
#else
  const GroupedLinear<float, 8, 16> fc1(mesh, 1, gate_and_up(ffn), Local<16>{});
#endif
}
