// A pipeline's layer gives a Partial value where the next stage expects a whole one
// error: typeshard: stages disagree on the placement
// shows: op::pipeline<dp>
// shows: axis<tp>
// shows: placement<Partial<
#include <typeshard/pipeline.hpp>

#include "prelude.hpp"

template <class Placement>
struct Stages {
  Floats<Shape<4, 8>, Replicate> input(MicroBatch) const;
  Floats<Shape<4, 8>, Placement> layer(Index, const Floats<Shape<4, 8>, Replicate>&, MicroBatch) const;
  Floats<Shape<>, Replicate> loss(const Floats<Shape<4, 8>, Replicate>&, MicroBatch) const;
};

void example(const Pipeline<Grid, dp>& pipeline) {
#ifdef MISTAKE
  pipeline.train(8, Stages<Partial<>>{});
#else
  pipeline.train(8, Stages<Replicate>{});
#endif
}
