// Measures each rank's peak memory while training under FSDP, against what FSDP needs in principle.
#include <cstdint>
#include <cstdio>
#include <typeshard/train.hpp>
#include <vector>

using namespace typeshard;

namespace {

struct dp : Axis<"dp"> {};
struct tp : Axis<"tp", 1> {};
using Grid = Mesh<Cpu, dp, tp>;

constexpr Index hidden = 256, ffn = 768, tokens_a_rank = 32;
constexpr Index unit_bytes = 3 * hidden * ffn * 4;
using Block = SwiGluMlp<float, hidden, ffn, Grid, tp>;

auto loss_of(const Grid& mesh, const std::vector<Block>& blocks) {
  auto x = normal<float, Shard<0>, Replicate>(mesh, Shape<dyn, hidden>{tokens_a_rank * mesh.size()}, Key{0}, 0.1);
  for (const Block& block : blocks) {
    const Gathered use(block);
    x = x + block(x);
  }
  return mean(x * x);
}

struct Measured {
  Index activations = 0;
  Index peak = 0;
};

// The activations are what a forward pass leaves behind. The peak is over the whole launch, making the model included.
Measured train(const Grid& mesh, Index layers) {
  std::vector<Block> blocks;
  for (Index i = 0; i < layers; ++i) {
    fully_shard<dp>(blocks.emplace_back(mesh, Shape<hidden, ffn>{}, Key{static_cast<std::uint64_t>(i)}));
  }
  AdamW optimizer(mesh, blocks);
  Measured measured;
  for (int step = 0; step < 3; ++step) {
    const Index resting = mesh.memory().bytes_in_use;
    const auto loss = loss_of(mesh, blocks);
    measured.activations = mesh.memory().bytes_in_use - resting;
    backward(loss);
    optimizer.step({.max_norm = 1});
    optimizer.zero_grad();
  }
  measured.peak = mesh.memory().peak_bytes;
  return measured;
}

double mebibytes(Index bytes) { return static_cast<double>(bytes) / (1 << 20); }

}  // namespace

int main() {
  std::printf(
      "| Units | Ranks | (parameters + gradients + state) / ranks, MiB | Two units | Activations | Peak | Ratio |\n");
  std::printf("|--:|--:|--:|--:|--:|--:|--:|\n");
  for (const Index layers : {30, 4}) {
    for (const Index ranks : {2, 4, 8}) {
      std::vector<Measured> all(static_cast<std::size_t>(ranks));
      launch<Grid>({ranks, 1}, [&](Grid mesh) { all[static_cast<std::size_t>(mesh.rank())] = train(mesh, layers); });
      Measured worst;
      for (const Measured& one : all) worst = one.peak > worst.peak ? one : worst;
      const double shares = mebibytes(4 * layers * unit_bytes / ranks);
      const double units = mebibytes(2 * unit_bytes);
      const double activations = mebibytes(worst.activations);
      std::printf("| %d | %d | %.1f | %.1f | %.1f | %.1f | %.2f |\n", static_cast<int>(layers), static_cast<int>(ranks),
                  shares, units, activations, mebibytes(worst.peak),
                  mebibytes(worst.peak) / (shares + units + activations));
    }
  }
  return 0;
}
