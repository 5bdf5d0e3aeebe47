// A real tensor meets a complex scalar
// error: typeshard: a complex scalar would lose
// shows: element<float>
#include <complex>

#include "prelude.hpp"

void example(const Floats<Shape<8>, Shard<0>>& x, std::complex<float> phase) {
#ifdef MISTAKE
  const auto y = x * phase;
#else
  const auto y = cast<std::complex<float>>(x) * phase;
#endif
}
