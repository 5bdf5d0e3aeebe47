// A model lists one rank's piece as a parameter
// Each rank would save its own piece under the one name, and the global norm could not tell pieces from replicas.
// error: typeshard: a parameter needs a global shape
// shows: op::parameter
#include <typeshard/train/parameters.hpp>

#include "prelude.hpp"

void example(Parameters& list, const Floats<Shape<8, 4>, Shard<0>>& experts) {
#ifdef MISTAKE
  list.add("experts", to_local(experts));
#else
  list.add("experts", experts);
#endif
}
