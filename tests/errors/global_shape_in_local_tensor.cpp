// A LocalTensor is declared with a global shape
// error: typeshard: a whole tensor was given where
// shows: op::local_tensor
#include "prelude.hpp"

void example() {
#ifdef MISTAKE
  const LocalTensor<float, Shape<8>> x;
#else
  const LocalTensor<float, LocalShape<4>> x;
#endif
}
