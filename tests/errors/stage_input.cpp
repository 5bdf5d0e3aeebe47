// A pipeline's layer takes a split tensor, and the stage before it gives a whole one
// error: typeshard: a stage does not take the tensor
// shows: op::pipeline<dp>
#include <typeshard/pipeline.hpp>

#include "prelude.hpp"

template <class Placement>
struct Stages {
  Floats<Shape<4, 8>, Replicate> input(MicroBatch) const;
  Floats<Shape<4, 8>, Replicate> layer(Index, const Floats<Shape<4, 8>, Placement>&, MicroBatch) const;
  Floats<Shape<>, Replicate> loss(const Floats<Shape<4, 8>, Replicate>&, MicroBatch) const;
};

void example(const Pipeline<Grid, dp>& pipeline) {
#ifdef MISTAKE
  pipeline.train(8, Stages<Shard<0>>{});
#else
  pipeline.train(8, Stages<Replicate>{});
#endif
}
