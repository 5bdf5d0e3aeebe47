// A tensor-parallel layer is given a Partial input
// error: typeshard: a tensor-parallel layer takes
// shows: op::column_parallel<tp>
// shows: axis<tp>
// shows: placement<Partial<
#include "prelude.hpp"

void example(const SwiGluMlp<float, 8, 16, Line, tp>& mlp, const Floats<Shape<4, 8>, Partial<>>& x) {
#ifdef MISTAKE
  mlp(x);
#else
  mlp(redistribute<tp, Replicate>(x));
#endif
}
