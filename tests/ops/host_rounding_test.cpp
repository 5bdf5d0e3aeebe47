// Tests that a product rounds its fp32 input to bf16 only when the launch allows it.
#include <vector>

#include "support/expect.hpp"

namespace {

using namespace typeshard;

struct halves : Axis<"halves", 2> {};
using Pair = Mesh<Cpu, halves>;

TEST_CASE("bf16_products lets linear round its input, where the processor gains by it") {
  // 1 + 2^-10 is 1 in bf16, and all the sums are exact.
  const auto product = [](bool is_allowed) {
    std::vector<float> result;
    const auto body = [&](const Pair& mesh) {
      const auto x = tabulate<Replicate>(mesh, Shape<dyn, dyn>{40, 64}, [](Index, Index) { return 1 + 0x1p-10F; });
      const auto w = tabulate<Shard<0>>(mesh, Shape<dyn, dyn>{140, 64}, [](Index, Index) { return bf16(1); });
      const auto whole = to_vector(linear(x, w));
      if (mesh.rank() == 0) result = whole;
    };
    launch<Pair>(body, {.bf16_products = is_allowed});
    return result;
  };
  const auto all = [](float value) { return std::vector<float>(std::size_t{40} * 140, value); };
  const bool is_exact = product(false) == all(64.0625F);
  CHECK(is_exact);
  const bool follows = product(true) == all(detail::cpu::multiplies_pairs(detail::cpu::best_isa()) ? 64 : 64.0625F);
  CHECK(follows);
}

}  // namespace
