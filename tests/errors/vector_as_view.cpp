// A vector stands for a view
// error: typeshard: memory is passed as a View
#include "prelude.hpp"

void example(const Line& mesh, const std::vector<float>& data) {
#ifdef MISTAKE
  distribute<Shard<0>>(mesh, data);
#else
  distribute<Shard<0>>(mesh, Shape<dyn>{data.size()}, data);
#endif
}
