// The same on one rank, where the two sizes are equal
// error: typeshard: a rank-local layer takes Local
// shows: op::grouped_features
#include <typeshard/experts.hpp>

#include "prelude.hpp"

void example(const Mesh<Cpu, solo>& mesh) {
  const Local<8> ffn = local_extent<solo>(mesh, Global<8>{});
#ifdef MISTAKE
  const GroupedLinear<float, 16, 16> fc1(mesh, 1, gate_and_up(ffn) * mesh.size(solo{}), Local<16>{});
#else
  const GroupedLinear<float, 16, 16> fc1(mesh, 1, gate_and_up(ffn), Local<16>{});
#endif
}
