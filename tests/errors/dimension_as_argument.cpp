// A dimension is passed at run time
// error: typeshard: dimensions are template arguments
#include "prelude.hpp"

void example(const Floats<Shape<4, 8>, Shard<0>>& x) {
#ifdef MISTAKE
  to_vector(redistribute<tp, Replicate>(x * softmax(x, -1)));
#else
  to_vector(redistribute<tp, Replicate>(x * softmax<-1>(x)));
#endif
}
