// A rank-local layer is declared with local x TP
// Arithmetic on an extent gives a plain `Index`, which is no `Local`.
// error: typeshard: a rank-local layer takes Local
// shows: op::grouped_features
#include "prelude.hpp"

void example(const Line& mesh) {
  const Local<4> ffn = local_extent<tp>(mesh, Global<8>{});
#ifdef MISTAKE
  const GroupedLinear<float, 16, dyn> fc1(mesh, 1, Local<16>{}, gate_and_up(ffn) * mesh.size(tp{}));
#else
  const GroupedLinear<float, 16, 8> fc1(mesh, 1, Local<16>{}, gate_and_up(ffn));
#endif
}
