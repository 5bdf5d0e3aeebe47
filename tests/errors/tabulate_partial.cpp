// tabulate is asked for a Partial value
// Every rank would hold the whole value, which the sum would then count once for each.
// error: typeshard: this function makes whole values
// shows: op::tabulate
// shows: axis<tp>
#include "prelude.hpp"

void example(const Line& mesh) {
  const auto one = [](Index) { return 1.0F; };
#ifdef MISTAKE
  tabulate<Partial<>>(mesh, Shape<4>{}, one);
#else
  redistribute<Partial<>>(tabulate<Replicate>(mesh, Shape<4>{}, one));
#endif
}
