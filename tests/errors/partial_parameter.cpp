// A parameter is Partial
// Every rank would apply the whole update to its own term.
// error: typeshard: a parameter cannot be Partial
// shows: op::parameter
#include <typeshard/train/parameters.hpp>

#include "prelude.hpp"

void example(Parameters& list, const Floats<Shape<4>, Partial<>>& bias) {
#ifdef MISTAKE
  list.add("bias", bias);
#else
  list.add("bias", redistribute<Replicate>(bias));
#endif
}
