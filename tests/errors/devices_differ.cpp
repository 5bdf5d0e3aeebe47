// Operands are on different devices
// error: typeshard: the operands are on different devices
// shows: op::matmul
// shows: Gpu
#include "prelude.hpp"

void example(const Floats<Shape<8>, Replicate>& a,
             [[maybe_unused]] const Tensor<float, Shape<8>, Mesh<Gpu, tp>, Replicate>& b) {
#ifdef MISTAKE
  matmul(a, b);
#else
  matmul(a, a);
#endif
}
