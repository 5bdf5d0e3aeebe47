// What surrounds the fragments of docs/data-parallelism.md, for tests/tools/docs.py.
#include <typeshard/train.hpp>
#include <vector>

struct dp : Axis<"dp", 2> {};
struct tp : Axis<"tp", 2> {};
using Grid = Mesh<Cpu, dp, tp>;

// snippet: struct Model

void forward(const Grid& mesh, const Model& model, const TensorOn<Index, Shape<dyn>, Grid, On<dp, Shard<0>>>& ids) {
  // snippet: for (const auto& block : model.blocks) fully_shard
}
