// The same with sizes that are known only at run time
// error: typeshard: a rank-local layer takes Local
// shows: op::grouped_features
#include <typeshard/experts.hpp>

#include "prelude.hpp"

void example(const Mesh<Cpu, flex>& mesh, Global<dyn> features) {
#ifdef MISTAKE
  const GroupedLinear<float, dyn, 16> fc1(mesh, 1, features, Local<16>{});
#else
  const GroupedLinear<float, dyn, 16> fc1(mesh, 1, local_extent<flex>(mesh, features), Local<16>{});
#endif
}
