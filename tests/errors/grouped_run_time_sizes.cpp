// The same with sizes that are known only at run time
// error: typeshard: a rank-local layer takes Local
// shows: op::grouped_features
#include "prelude.hpp"

void example(const Mesh<Cpu, flex>& mesh, Global<dyn> features) {
#ifdef MISTAKE
  const GroupedLinear<float, 16, dyn> fc1(mesh, 1, Local<16>{}, features);
#else
  const GroupedLinear<float, 16, dyn> fc1(mesh, 1, Local<16>{}, local_extent<flex>(mesh, features));
#endif
}
