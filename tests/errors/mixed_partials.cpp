// A tensor is Partial in two ways
// The maximum of sums is not the sum of maxima.
// error: typeshard: different kinds of Partial
// shows: axis<dp>
// shows: other_axis<tp>
// shows: Max
#include "prelude.hpp"

void example() {
#ifdef MISTAKE
  const Tensor<float, Shape<4>, Grid, Partial<Sum>, Partial<Max>> x;
#else
  const Tensor<float, Shape<4>, Grid, Replicate, Partial<Max>> x;
#endif
}
