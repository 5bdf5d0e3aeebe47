// A plan of run-time sizes is used as a constant
// error: typeshard: a plan is a constant only
// shows: op::plan
#include "prelude.hpp"

void example(const Floats<Shape<dyn>, Shard<0>>& x) {
  using Whole = Floats<Shape<dyn>, Replicate>;
#ifdef MISTAKE
  plan<decltype(x), Whole>.bytes_received(0);
#else
  plan<decltype(x), Whole>(x.mesh(), x.shape()).bytes_received(0);
#endif
}
