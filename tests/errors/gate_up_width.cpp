// FC1 does not have twice FC2's inputs
// error: typeshard: in FC1 -> SwiGLU -> FC2
// shows: op::grouped_mlp
// shows: given<16>
// shows: expected<8>
#include <typeshard/experts.hpp>

#include "prelude.hpp"

void example(const Line& mesh, const GroupedLinear<float, 16, 4>& fc2) {
#ifdef MISTAKE
  const GroupedMlp mlp(GroupedLinear<float, 16, 16>(mesh, 1, Local<16>{}, Local<16>{}), fc2);
#else
  const GroupedMlp mlp(GroupedLinear<float, 8, 16>(mesh, 1, gate_and_up(Local<4>{}), Local<16>{}), fc2);
#endif
}
