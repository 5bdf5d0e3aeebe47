// A quantised layer is built from a Key
// Its format is a run-time value, which comes with its weights.
// error: typeshard: a Quantized layer has no format to draw its weights in
#include <typeshard/quantized.hpp>

#include "prelude.hpp"

void example(const Line& mesh) {
#ifdef MISTAKE
  const ColumnParallelLinear<Quantized, 8, 32, Line, tp> layer(mesh, Shape<8, 32>{}, Key{1});
#else
  const ColumnParallelLinear<Quantized, 8, 32, Line, tp> layer(mesh, Shape<8, 32>{}, WithBias::no);
#endif
}
