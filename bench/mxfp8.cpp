// Times `linear` on one core with a stored MXFP8 weight, and with one that is rounded for each call, against the same
// weight in float and in bf16.
#include "typeshard/mxfp8.hpp"

#include <cstdio>
#include <exception>
#include <vector>

#include "timing.hpp"

namespace {

using namespace typeshard;

struct core : Axis<"core", 1> {};
using Core = Mesh<Cpu, core>;

// One DeepSeek-V3 expert's FC1.
constexpr Index out_features = 4096;
constexpr Index in_features = 7168;

void compare(Core mesh) {
  const auto w = normal<float, Replicate>(mesh, Shape<out_features, in_features>{}, Key{1});
  const auto halves = cast<bf16>(w);
  const auto stored = quantize(reshape(w, Shape<out_features, in_features / 32, 32>{}));
  std::puts("| Rows | Stored MXFP8, ms | float / stored | bf16 / stored | float / rounded for each call |");
  std::puts("|--:|--:|--:|--:|--:|");
  for (const Index rows : {1, 4, 16, 32, 256}) {
    const auto x = normal<float, Replicate>(mesh, Shape<dyn, in_features>{rows}, Key{2});
    const std::vector<double> seconds =
        bench::median_seconds({[&] { linear(x, stored); }, [&] { linear(x, w); }, [&] { linear(x, halves); },
                               [&] { linear(x, w, Mxfp8<>{}); }},
                              {.rounds = 5, .seconds_per_turn = 0.005});
    std::printf("| %d | %.2f | %.2f | %.2f | %.2f |\n", int(rows), seconds[0] * 1e3, seconds[1] / seconds[0],
                seconds[2] / seconds[0], seconds[1] / seconds[3]);
  }
}

}  // namespace

int main() try {
  launch<Core>(compare);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "mxfp8: %s\n", error.what());
  return 1;
}
