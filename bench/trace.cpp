// Times the two smallest calls that a trace records. trace.py runs it with the trace on, off, and compiled out.
#include <cstdint>
#include <cstdio>
#include <typeshard/typeshard.hpp>
#include <vector>

#include "timing.hpp"

using namespace typeshard;

namespace {

struct tp : Axis<"tp", 2> {};
using Pair = Mesh<Cpu, tp>;

}  // namespace

int main() {
  launch<Pair>([](const Pair& mesh) {
    const auto a = zeros<float, Shard<0>>(mesh, Shape<8, 8>{});
    const auto whole = zeros<float, Replicate>(mesh, Shape<8, 8>{});
    const bench::Work add = [&] { const auto sum = a + a; };
    const bench::Work gather = [&] { redistribute_into(whole, a); };
    const std::vector<double> seconds = bench::median_seconds({add, gather}, std::vector<std::int64_t>(2, 200), 15);
    if (mesh.rank() == 0) std::printf("%.2f %.2f\n", seconds[0] * 1e9, seconds[1] * 1e9);
  });
  return 0;
}
