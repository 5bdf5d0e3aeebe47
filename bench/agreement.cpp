// What it costs to check that ranks agree: hashing against reading the same memory, and the lineage of a model's
// operations against the model.
#include <cstdio>
#include <exception>
#include <numeric>
#include <typeshard/train.hpp>
#include <typeshard/transformer.hpp>
#include <vector>

#include "timing.hpp"

namespace {

using namespace typeshard;

struct tp : Axis<"tp", 2> {};
using Line = Mesh<Cpu, tp>;

// SmolLM2-135M's blocks.
constexpr Index layers = 30, hidden = 576, features = 1536;

struct Block {
  SelfAttention<float, hidden, Line, tp> attention;
  SwiGluMlp<float, hidden, features, Line, tp> mlp;
  Tensor<float, Shape<hidden>, Line, Replicate> scale;

  Block(const Line& mesh, Key key)
      : attention(mesh, {.hidden = hidden, .heads = 9, .kv_heads = 3, .head_dim = 64}, key),
        mlp(mesh, key),
        scale(ones<float, Replicate>(mesh, Shape<hidden>{})) {}

  template <class X>
  X operator()(const X& input, auto& earlier) const {
    const X x = input + attention(rms_norm(input, scale, 1e-5), NoRotation{}, earlier);
    return x + mlp(rms_norm(x, scale, 1e-5));
  }

  void parameters(auto& list) const {
    list.add("attention", attention);
    list.add("mlp", mlp);
    list.add("scale", scale);
  }
};

void print_row(const char* name, double own, double other, double target) {
  std::printf("| %s | %.4f | %.2f | %.2f | %g |\n", name, own * 1e3, other * 1e3, other / own, target);
}

void time_hashing() {
  const std::vector<std::uint64_t> words(std::size_t{1} << 25U, 7);
  volatile std::uint64_t kept = 0;
  const std::vector<double> seconds =
      bench::median_seconds({[&] { kept = detail::hash_bytes(words.data(), std::ssize(words) * 8); },
                             [&] { kept = std::reduce(words.begin(), words.end()); }});
  print_row("hashing 256 MiB, against summing it", seconds[0], seconds[1], 0.9);
}

// The check cannot be switched off, so its work is repeated alone: for every array that `work` makes, internal ones
// too, that of an operation on three operands whose replicas lie on different groups, which is the dearest kind.
void time_share(const Line& mesh, const char* name, const bench::Work& work) {
  detail::Rank& rank = device_mesh_of(mesh).rank();
  work();
  const Index before = rank.arrays_made();
  work();
  const Index arrays = rank.arrays_made() - before;
  const auto made = [&](int seed) { return array_of(normal<float, Replicate>(mesh, Shape<1>{}, Key{seed})); };
  const detail::Array operands[] = {made(0), made(1), made(2)};
  const detail::ReplicaDigests::Entry entry{{&device_mesh_of(mesh), 1}, {1, 1}};
  for (const detail::Array& x : operands) x->lineage.add_replicas(&entry, &entry + 1, detail::MergeOrder::fixed);
  const detail::Array result = made(3);
  const bench::Work check = [&] {
    for (Index i = 0; i < arrays; ++i) {
      const detail::CallSite site{"linear", detail::SourceLocation{}};
      detail::OpScope scope(rank, site, 1);
      for (const detail::Array& x : operands) scope.add_operand(*x);
      scope.finish(*result);
    }
  };
  const std::vector<double> seconds = bench::median_seconds({check, work}, {1, 1}, 9);
  if (mesh.rank() == 0) print_row(name, seconds[0], seconds[1], 50);
}

void time_model(const Line& mesh) {
  std::vector<Block> blocks;
  std::vector<decltype(blocks[0].attention.make_cache<float>(1, 1))> caches;
  caches.reserve(layers);
  for (Index i = 0; i < layers; ++i)
    caches.push_back(blocks.emplace_back(mesh, Key{i}).attention.make_cache<float>(1, 64));
  const auto tokens = [&](Index count) { return normal<float, Replicate>(mesh, Shape<1, dyn, hidden>{count}, Key{0}); };
  time_share(mesh, "a decoded token's check, against the token", [&] {
    auto x = tokens(1);
    for (std::size_t i = 0; i < blocks.size(); ++i) x = blocks[i](x, caches[i]);
  });

  AdamW optimizer(mesh, blocks);
  std::vector<Index> positions(128);
  std::iota(positions.begin(), positions.end(), 0);
  const CausalMask mask(mesh, positions);
  time_share(mesh, "a training step's check, against the step", [&] {
    auto x = tokens(128);
    for (const Block& block : blocks) x = block(x, mask);
    backward(mean(x * x));
    optimizer.step();
    optimizer.zero_grad();
  });
}

}  // namespace

int main() try {
  std::puts("| Case | The check, ms | Other side, ms | Ratio | Target |\n| --- | --: | --: | --: | --: |");
  time_hashing();
  launch<Line>(time_model);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "agreement: %s\n", error.what());
  return 1;
}
