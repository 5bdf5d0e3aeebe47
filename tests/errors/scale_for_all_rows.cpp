// A grouped MLP gets one scale for all its rows
// error: typeshard: a scaled SwiGLU takes one scale for each row
// shows: op::fused_mlp
// shows: given<1>
// shows: expected<6>
#include <typeshard/experts.hpp>

#include "prelude.hpp"

using Mlp = GroupedMlp<GroupedLinear<float, 8, 16>, GroupedLinear<float, 16, 4>>;

void example(const Line& mesh, const Mlp& mlp, const LocalTensor<float, LocalShape<6, 16>>& x) {
  const Index counts[] = {6};
#ifdef MISTAKE
  mlp(x, counts, LocalTensor<float, LocalShape<1>>(mesh, {}));
#else
  mlp(x, counts, LocalTensor<float, LocalShape<6>>(mesh, {}));
#endif
}
