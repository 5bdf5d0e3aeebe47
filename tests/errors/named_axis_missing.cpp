// TensorOn names an axis that the mesh lacks
// error: typeshard: the mesh has no such axis
// shows: op::declare
// shows: On<ep
#include "prelude.hpp"

void example() {
#ifdef MISTAKE
  const TensorOn<float, Shape<8>, Grid, On<ep, Shard<0>>> x;
#else
  const TensorOn<float, Shape<8>, Grid, On<tp, Shard<0>>> x;
#endif
}
