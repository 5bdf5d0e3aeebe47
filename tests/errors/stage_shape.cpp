// A pipeline's layer gives a wider tensor than the next stage expects
// error: typeshard: stages disagree on the shape
// shows: extent<16>
// shows: other_extent<8>
#include <typeshard/pipeline.hpp>

#include "prelude.hpp"

template <Index Width>
struct Stages {
  Floats<Shape<4, 8>, Replicate> input(MicroBatch) const;
  Floats<Shape<4, Width>, Replicate> layer(Index, const Floats<Shape<4, 8>, Replicate>&, MicroBatch) const;
  Floats<Shape<>, Replicate> loss(const Floats<Shape<4, 8>, Replicate>&, MicroBatch) const;
};

void example(const Pipeline<Grid, dp>& pipeline) {
#ifdef MISTAKE
  pipeline.train(8, Stages<16>{});
#else
  pipeline.train(8, Stages<8>{});
#endif
}
