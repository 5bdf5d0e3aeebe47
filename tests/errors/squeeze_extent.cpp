// The dimension to squeeze is not 1
// error: typeshard: squeeze drops a dimension of extent 1
// shows: dimension<1>
// shows: extent<8>
#include "prelude.hpp"

void example(const Floats<Shape<1, 8>, Replicate>& x) {
#ifdef MISTAKE
  squeeze<1>(x);
#else
  squeeze<0>(x);
#endif
}
