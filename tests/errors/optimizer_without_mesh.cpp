// An optimizer is made without its mesh
// error: typeshard: an optimizer takes the whole mesh first
#include "prelude.hpp"
#include "typeshard/train.hpp"

void example([[maybe_unused]] const Line& mesh, const Floats<Shape<8>, Shard<0>>& model) {
#ifdef MISTAKE
  const AdamW optimizer(model, {.learning_rate = 0.1});
#else
  const AdamW optimizer(mesh, model, {.learning_rate = 0.1});
#endif
}
