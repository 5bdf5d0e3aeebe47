// Measures the rates that a dry run is told, on one core and on two at once, and prints each set as dry_run's flags.
#include <cstdio>
#include <typeshard/typeshard.hpp>
#include <vector>

#include "timing.hpp"

using namespace typeshard;

namespace {

struct tp : Axis<"tp"> {};
using Line = Mesh<Cpu, tp>;

void measure(const Line& mesh) {
  constexpr Index side = 1024;
  const auto matrix = [&](Index rows, Index columns) {
    return normal<float, Shard<0>>(mesh, Shape<dyn, dyn>{rows * mesh.size(), columns}, Key{1});
  };
  const auto weight = normal<float, Replicate>(mesh, Shape<dyn, dyn>{side, side}, Key{2});
  const auto square = matrix(side, side);
  const auto large = matrix(16 * side, side);
  const auto tiny = matrix(1, 1);
  const std::vector<double> seconds = bench::median_seconds(
      {[&] { linear(square, weight); }, [&] { const auto sum = large + large; }, [&] { const auto sum = tiny + tiny; },
       [&] { redistribute<Replicate>(square); }, [&] { redistribute<Replicate>(tiny); }},
      {1, 1, 1000, 4, 1000}, 15);
  if (mesh.rank() != 0) return;
  const double bytes = 4.0 * side * side;
  // The sum reads one operand, twice over, and writes its result.
  std::printf("--tflops %.3g --memory-speed %.3g --kernel-latency %.2g", bytes * side / 2 / seconds[0] / 1e12,
              2 * 16 * bytes / seconds[1] / 1e9, seconds[2] * 1e6);
  if (mesh.size() > 1)
    std::printf(" --host-speed %.3g --host-latency %.2g", bytes / seconds[3] / 1e9, seconds[4] * 1e6);
  std::puts("");
}

}  // namespace

int main() {
  for (const Index ranks : {1, 2}) launch<Line>(ranks, measure);
  return 0;
}
