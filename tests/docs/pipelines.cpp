// What surrounds the fragments of docs/pipelines.md, for tests/tools/docs.py.
#include <optional>
#include <typeshard/pipeline.hpp>
#include <typeshard/transformer.hpp>
#include <vector>

struct pp : Axis<"pp"> {};
struct dp : Axis<"dp"> {};
struct tp : Axis<"tp"> {};

// snippet: using World =

struct Model {
  VocabParallelEmbedding<float, 1000, 512, Stage, tp> embedding;
  std::vector<std::optional<SwiGluMlp<float, 512, 2048, Stage, tp>>> blocks;
  ColumnParallelLinear<float, 1000, 512, Stage, tp> head;

  Model(const Stage& mesh, const Pipeline<World, pp>& pipeline);
  void parameters(auto& list) const { list.add("blocks", blocks); }
};

struct Batch {
  using Ids = TensorOn<Index, Shape<dyn>, Stage, On<dp, Shard<0>>>;

  Index rows;
  Ids ids(Index offset, Index count) const;
  Ids targets(Index offset, Index count) const;
};

// snippet: struct Stages

void step(const World& world, const Batch& batch) {
  // snippet: Pipeline pipeline(
}
