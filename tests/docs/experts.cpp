// What surrounds the fragments of docs/experts.md, for tests/tools/docs.py.
#include <typeshard/checkpoint.hpp>
#include <typeshard/expert_files.hpp>

struct dp : Axis<"dp"> {};
struct tp : Axis<"tp"> {};
struct edp : Axis<"edp"> {};
struct ep : Axis<"ep"> {};

// snippet: using Grid =

void mixture(const Grid& mesh, const Tensor<float, Shape<dyn, 7168>, Grid, Shard<0>, Shard<0>>& x) {
  // snippet: const MixtureOfExperts layer(
}

using Routed = RoutedExperts<float, dyn, dyn, dyn, Experts, ep>;

void convert(const Experts& mesh, const Safetensors& files, SafetensorsWriter& writer, Index count, Index hidden,
             Index ffn) {
  // snippet: const StoredExperts separate
}
