// A product's plan of run-time sizes is used as a constant
// error: typeshard: a product's plan is a constant only
// shows: op::product_plan
#include <iostream>

#include "prelude.hpp"

void example(const Floats<Shape<dyn, 8>, Shard<0>>& x, const Floats<Shape<8, 8>, Shard<0>>& w) {
#ifdef MISTAKE
  std::cout << linear_plan<decltype(x), decltype(w), decltype(x)>;
#else
  std::cout << linear_plan<decltype(x), decltype(w), decltype(x)>(x.mesh(), x.shape(), w.shape());
#endif
}
