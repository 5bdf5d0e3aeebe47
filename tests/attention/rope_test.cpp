// Tests rotary position embeddings against transformers' frequencies, at global positions.
#include <cmath>

#include "attention/reference.hpp"
#include "attention/rope_frequencies.hpp"

namespace {

using namespace typeshard;
using namespace support;
namespace ref = reference;

using Table = Tensor<float, Shape<dyn, 2, dyn>, Cube, R, S0, R>;

static_assert(allowed<op::rope, Keys<P, S1, S2>, Table> && !allowed<op::rope, Keys<R, S1, S3>, Table>);
static_assert(!allowed<op::rope, Keys<R, S2, R>, Table> && !allowed<op::rope, Keys<R, S1, R, Index>, Table>);
static_assert(!allowed<op::rope_rotation, Places<R, float>> && !allowed<op::rope_rotation, Places<P>>);

constexpr Index head_dim = 24;
// In the order of rope_frequencies.py.
const RopeOptions settings[] = {
    {.theta = 1e5},
    {.scaling = RopeScaling::linear, .factor = 3},
    {.theta = 5e5, .scaling = RopeScaling::llama3, .factor = 8, .original_context = 8192},
    {.theta = 1e6, .scaling = RopeScaling::yarn, .factor = 4, .original_context = 32768},
    {.scaling = RopeScaling::yarn, .factor = 40, .original_context = 4096, .mscale = 1, .mscale_all_dim = 0.707},
    {.theta = 1.5e5,
     .scaling = RopeScaling::yarn,
     .factor = 32,
     .original_context = 4096,
     .truncate = false,
     .attention_factor = 1.25},
};

Dense turned(const Dense& x, const ref::Indices& positions, const float* setting, RopePairs pairs) {
  return ref::generate(x.shape, [&](const ref::Indices& index) {
    const Index i = index.back();
    const bool is_halved = pairs == RopePairs::halves;
    const bool is_first = is_halved ? i < head_dim / 2 : i % 2 == 0;
    ref::Indices partner = index;
    partner.back() += (is_first ? 1 : -1) * (is_halved ? head_dim / 2 : 1);
    const double angle = float(ref::item(positions, index[1])) * setting[1 + (is_halved ? i % (head_dim / 2) : i / 2)];
    return setting[0] * (x.at(index) * std::cos(angle) + (is_first ? -1 : 1) * x.at(partner) * std::sin(angle));
  });
}

// So far out, a frequency that is wrong in its last place gives a wrong result.
TEST_CASE("RoPE has transformers' frequencies, for every scaling and both pairings") {
  const ref::Indices positions{0, 1, 100000, 131071, 77};
  const Dense x = ref::sample({2, 5, 3, 2, head_dim}, 1);
  for (const Sizes& sizes : {Sizes{1, 1, 1}, {1, 2, 2}, {1, 4, 1}}) {
    on_mesh<Cube>(sizes, [&](Cube mesh) {
      Expect expect(mesh);
      const auto at = place<Places<S0>>(mesh, ref::listed(positions));
      for (std::size_t s = 0; s < std::size(settings); ++s) {
        for (const RopePairs pairs : {RopePairs::halves, RopePairs::adjacent}) {
          RopeOptions options = settings[s];
          options.pairs = pairs;
          const auto y = rope(place<Queries<S0, S1, S2>>(mesh, x), rope_rotation(at, head_dim, options));
          expect(typed<Queries<S0, S1, S2>>(y), turned(x, positions, transformers_rope[s], pairs));
        }
      }
    });
  }
}

TEST_CASE("RoPE's divisors divide the frequencies, and are one above 0 for each pair") {
  const ref::Indices positions{0, 1, 100000};
  const Dense x = ref::sample({1, 3, 1, head_dim}, 1);
  on_mesh<Cube>({1, 1, 1}, [&](Cube mesh) {
    Expect expect(mesh);
    const auto at = place<Places<R>>(mesh, ref::listed(positions));
    std::vector<float> divisors(head_dim / 2, 3);
    expect(rope(place<Keys<R, R, R>>(mesh, x), rope_rotation(at, head_dim, {.divisors = divisors})),
           turned(x, positions, transformers_rope[1], RopePairs::halves));
    expect.refusal([&] { rope_rotation(at, 8, {.divisors = divisors}); }, {"one for each rotated pair", "12 for 4"});
    divisors[5] = 0;
    expect.refusal([&] { rope_rotation(at, head_dim, {.divisors = divisors}); }, {"divisors are more than 0"});
  });
}

TEST_CASE("on a balanced split of 8 tokens, rank 0 turns by positions 0, 1, 6 and 7") {
  const Dense x = ref::sample({1, 8, 1, head_dim}, 1);
  const Dense expected = turned(x, {0, 1, 6, 7, 2, 3, 4, 5}, transformers_rope[0], RopePairs::halves);
  on_mesh<Cube>({2, 2, 1}, [&](Cube mesh) {
    Expect expect(mesh);
    const ref::Indices order = balanced_order(8, 2);
    const auto positions = tabulate<On<cp, S0>>(mesh, Shape<8>{}, [&](Index i) { return ref::item(order, i); });
    if (mesh.coordinate(cp{}) == 0) CHECK(piece(positions) == ref::Indices{0, 1, 6, 7});
    const auto rotation = rope_rotation(positions, head_dim, settings[0]);
    expect(rope(place<Keys<R, S1, R, bf16>>(mesh, x), rotation), expected);
    expect(rope(place<Keys<P, R, R>>(mesh, x), rotation), expected);
  });
}

TEST_CASE("RoPE refuses sizes and settings that make no sense") {
  on_mesh<Cube>({1, 1, 1}, [](Cube mesh) {
    Expect expect(mesh);
    const auto at = place<Places<S0>>(mesh, ref::listed({0, 1, 2}));
    const auto x = place<Queries<S0, S1, S2>>(mesh, ref::sample({1, 3, 1, 1, 4}, 1));
    expect.refusal([&] { rope_rotation(at, 5); }, {"head_dim is even", "given 5"});
    expect.refusal([&] { rope(x, rope_rotation(at, 6)); }, {"extents differ", "extent 6, other extent 4"});
    expect.refusal([&] { rope_rotation(at, 4, {.theta = 0}); }, {"theta"});
    expect.refusal([&] { rope_rotation(at, 4, {.factor = 2}); }, {"unless a scaling is chosen"});
    expect.refusal([&] { rope_rotation(at, 4, {.scaling = RopeScaling::yarn}); }, {"original_context"});
  });
}

}  // namespace
