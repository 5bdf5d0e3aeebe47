// tabulate's function takes the wrong number of indices
// error: typeshard: tabulate calls its function
// shows: op::tabulate
// shows: dimensions<2>
#include "prelude.hpp"

void example(const Line& mesh) {
#ifdef MISTAKE
  tabulate<Shard<0>>(mesh, Shape<4, 8>{}, [](Index i) { return i; });
#else
  tabulate<Shard<0>>(mesh, Shape<4, 8>{}, [](Index i, Index j) { return i + j; });
#endif
}
