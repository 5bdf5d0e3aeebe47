// A product's plan of run-time sizes is used as a constant
// error: typeshard: a product's plan is a constant only
// shows: op::product_plan
#include "prelude.hpp"

void example(const Floats<Shape<dyn, 8>, Shard<0>>& x, const Floats<Shape<8, 8>, Shard<0>>& w) {
#ifdef MISTAKE
  linear_plan<decltype(x), decltype(w), decltype(x)>.max_bytes_received();
#else
  linear_plan<decltype(x), decltype(w), decltype(x)>(x.mesh(), x.shape(), w.shape()).max_bytes_received();
#endif
}
