// What surrounds the fragments of docs/checkpoints.md, for tests/tools/docs.py.
#include <filesystem>
#include <typeshard/checkpoint.hpp>

struct tp : Axis<"tp", 2> {};
using Line = Mesh<Cpu, tp>;
constexpr Index hidden = 8, ffn = 16, heads = 4, kv_heads = 2, head_dim = 2;
using Mlp = SwiGluMlp<float, hidden, ffn, Line, tp>;
using Heads = Tensor<float, Shape<dyn, head_dim, hidden>, Line, Shard<0>>;

void resume(const Line& mesh, const Mlp& model, AdamW& optimizer, Index next_row) {
  // snippet: const Checkpoint checkpoint(
}

void write(const Line& mesh, const Mlp& mlp, const ColumnParallelLinear<float, ffn, hidden, Line, tp>& up,
           const Heads& q, const Heads& k, const std::filesystem::path& folder) {
  // snippet: SafetensorsWriter writer(
}
