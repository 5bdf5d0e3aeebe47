// Our side of generate.py: the decoder of examples/generate.cpp, compiled only for a Llama in bf16.
// Arguments: MODEL LOGITS_FILE RANKS THREADS default|bf16_products|reproducible. A turn with no prompt times the
// memory instead.
#include <algorithm>
#include <cstdio>
#include <exception>
#include <span>
#include <string>
#include <typeshard/reproducible.hpp>
#include <vector>

#include "../examples/lm/decoder.hpp"
#include "generate/turns.hpp"

namespace {

using namespace lm;
using Line = Mesh<Cpu, tp>;
namespace cpu = typeshard::detail::cpu;

// Reads `count` floats as `Streams` equal parts side by side, and prefetches `ahead` floats further on in each.
template <int Streams>
struct ReadMemory {
  template <int Bytes>
  TYPESHARD_INLINE static float run(const float* data, Index count, Index ahead) {
    constexpr int w = Bytes / 4;
    const Index part = (count - ahead) / Streams / 64 * 64;
    cpu::Vec<float, w> sums[4] = {};
    for (Index i = 0; i < part; i += 64) {
      TYPESHARD_UNROLL
      for (int line = 0; line < 4 * Streams; ++line) {
        const float* at = data + line / 4 * part + i + line % 4 * Index{16};
        if (ahead > 0) __builtin_prefetch(at + ahead);
        sums[line % 4] += cpu::load<w>(at);
      }
    }
    return cpu::horizontal_sum(sums[0] + sums[1] + sums[2] + sums[3]);
  }
};

// Also waits for every rank.
Index from_first_rank(const Line& mesh, Index own) {
  return to_vector(tabulate<Shard<0>>(mesh, Vector{mesh.size()}, [=](Index /*rank*/) { return own; }))[0];
}

// The time in which the ranks read their pieces at once, in the fastest of several ways. Each is timed over as many
// passes as a short decoding makes, so that no lucky moment counts as the limit.
double seconds_to_read(const Line& mesh, const auto& memory) {
  constexpr int passes = 8;
  const auto piece = memory.local();
  double least = 1e9;
  for (const auto read : {cpu::dispatch<ReadMemory<1>, const float*, Index, Index>,
                          cpu::dispatch<ReadMemory<4>, const float*, Index, Index>,
                          cpu::dispatch<ReadMemory<8>, const float*, Index, Index>}) {
    for (const Index ahead : {0, 256, 1024}) {
      from_first_rank(mesh, 0);
      turns::Stopwatch watch;
      for (int pass = 0; pass < passes; ++pass) {
        [[maybe_unused]] const volatile float sum = read(piece.data(), piece.size(), ahead);
      }
      from_first_rank(mesh, 0);
      least = std::min(least, watch.lap() / passes);
    }
  }
  return least;
}

void serve(const Line& mesh, const Settings& settings, const Weights& weights, const std::string& logits_file) {
  DecoderOf<Llama<bf16, float, Line>, Line> decoder(mesh, settings, weights, turns::context, {});
  const auto ids = turns::script<Index>(settings.vocabulary);
  Tensor<float, Vector, Line, Shard<0>> memory;
  for (;;) {
    turns::Turn turn;
    if (mesh.rank() == 0 && !turn.read()) turn.prompt = -1;
    const Index prompt = from_first_rank(mesh, turn.prompt);
    const Index steps = from_first_rank(mesh, turn.steps);
    if (prompt < 0) return;
    if (prompt == 0) {
      if (!memory.has_value())
        memory = tabulate<Shard<0>>(mesh, Vector{weights.bytes / 4}, [](Index i) { return float(i); });
      const double seconds = seconds_to_read(mesh, memory);
      if (mesh.rank() == 0) turns::answer(seconds, double(weights.bytes), {0}, logits_file);
      continue;
    }
    decoder.restart();
    turns::Stopwatch watch;
    auto logits = read_prompt(mesh, decoder, {ids.data(), ids.data() + prompt}, false, [](Index, const auto&) {});
    sample(logits);
    const double reading = watch.lap();
    for (Index step = 0; step < steps; ++step) {
      logits = decoder.extend({ids.data() + prompt + step, 1}, Decoder<Line>::Wanted::last);
      sample(logits);
    }
    const double decoding = watch.lap();
    const std::vector<float> last = to_vector(logits);
    if (mesh.rank() == 0) turns::answer(reading, decoding, last, logits_file);
  }
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 6) throw Error("usage: generate MODEL LOGITS_FILE RANKS THREADS MODE; bench/run generate starts it");
  const Settings settings = read_settings(argv[1]);
  const Weights weights(argv[1], settings);
  if (settings.family != Family::llama || weights.stored != Stored::bf16) throw Error("the model is no Llama in bf16");
  const std::string mode = argv[5];
  launch<Line>({std::stol(argv[3])}, [&](const Line& mesh) { serve(mesh, settings, weights, argv[2]); },
               {.threads = std::stoi(argv[4]),
                .bf16_products = mode == "bf16_products",
                .reproducible = mode == "reproducible"});
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "generate: %s\n", error.what());
  return 1;
}
