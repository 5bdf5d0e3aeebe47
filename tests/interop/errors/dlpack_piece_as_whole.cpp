// The shape of a DLPack piece is given as the tensor's
// error: typeshard: one rank's piece was given where the whole tensor belongs
// shows: op::declare<
#include <typeshard/dlpack.hpp>

#include "../../errors/prelude.hpp"

void example(const Line& mesh, DLManagedTensor* piece) {
#ifdef MISTAKE
  from_dlpack<float, Shard<0>>(mesh, LocalShape<2, 8>{}, piece);
#else
  from_dlpack<float, Shard<0>>(mesh, Shape<4, 8>{}, piece);
#endif
}
