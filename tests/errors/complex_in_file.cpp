// A complex<double> is written to a safetensors file
// error: typeshard: safetensors has no type for complex<double>
// shows: complex<double>
#include <complex>
#include <typeshard/checkpoint.hpp>

#include "prelude.hpp"

void example(const Tensor<std::complex<double>, Shape<8>, Line, Shard<0>>& x, SafetensorsWriter& writer) {
#ifdef MISTAKE
  writer.add("x", x);
#else
  writer.add("x", cast<std::complex<float>>(x));
#endif
}
