// Tests the rank-local layers over ragged groups of rows.
#include "support/expect.hpp"

namespace {

using namespace typeshard;
using namespace support;
namespace ref = reference;
using ref::sample;

using Rows = LocalOf<float, dyn, dyn>;
using Weights = LocalOf<float, dyn, dyn, dyn>;
using Layer = GroupedLinear<float, dyn, dyn, Device>;

static_assert(allowed<op::grouped_features<>, Line, Local<4>, Local<dyn>>);
static_assert(!allowed<op::grouped_features<>, Line, Local<4>, Global<8>> &&
              !allowed<op::grouped_features<>, Line, Global<dyn>, Local<4>>);
static_assert(!allowed<op::grouped_features<>, Line, Local<4>, decltype(Local<4>{} * 2)>);
static_assert(!allowed<op::grouped_features<8, 4>, Line, Local<4>, Local<4>>);
static_assert(allowed<op::grouped_mlp, LocalOf<float, 2, 8, 3>, LocalOf<float, 2, 3, 4>>);
static_assert(!allowed<op::grouped_mlp, LocalOf<float, 2, 16, 3>, LocalOf<float, 2, 3, 4>>);
static_assert(!allowed<op::grouped_linear, Matrix<R, R>, Weights> && !allowed<op::grouped_linear, Weights, Weights>);
static_assert(std::same_as<decltype(gate_and_up(Local<4>{})), Local<8>>);

Dense grouped(const Dense& x, const Dense& w, const Sizes& counts) {
  Dense y{{0, w.shape[1]}, {}};
  for (Index g = 0; g < w.shape[0]; ++g) {
    y = concat(y, linear(slice(x, 0, y.shape[0], item(counts, g)), drop(slice(w, 0, g, 1), 0)), 0);
  }
  return y;
}

TEST_CASE("each group of rows meets its own weight, and ranks may have different numbers of rows") {
  on_planes([](Plane mesh) {
    Expect expect(mesh);
    const Dense w = sample({3, 5, 4}, 1);
    const GroupedLinear layer(place<LocalOf<float, 3, 5, 4>>(mesh, w));
    for (const Sizes& counts : {Sizes{2, 0, mesh.rank() + 1}, {0, 0, 0}, {0, 20, 1}}) {
      const Dense a = sample({counts[0] + counts[1] + counts[2], 4}, mesh.rank());
      expect.exactly(typed<LocalOf<float, dyn, 5>>(layer(place<Rows>(mesh, a), counts)), grouped(a, w, counts));
    }
    const auto x = place<Rows>(mesh, sample({3, 4}, 2));
    expect.refusal([&] { layer(x, Sizes{1, 2}); }, {"row counts", "in GroupedLinear: given 2, expected 3"});
    expect.refusal([&] { layer(x, Sizes{1, 1, 0}); }, {"row counts", "given 2, expected 3"});
    expect.refusal([&] { layer(x, Sizes{-1, 2, 2}); }, {"row counts", "given -1"});
    expect.refusal([&] { layer(x, Sizes{1, INT64_MAX, INT64_MAX}); }, {"row counts"});
    expect.refusal([&] { layer(place<Rows>(mesh, sample({3, 5}, 2)), Sizes{1, 1, 1}); }, {"extent 4, other extent 5"});
  });
}

TEST_CASE("grouped MLPs over each rank's share of the features add up to the whole one") {
  on_planes([](Plane mesh) {
    Expect expect(mesh);
    const Sizes counts{3, 4};
    const Dense a = sample({7, 6}, 1) * ref::scalar(0.25);
    const Dense w1 = sample({2, 2, 5, 6}, 2);
    const Dense w2 = sample({2, 6, 5}, 3);
    const auto features = local_extent<tp>(mesh, 5);
    const auto pairs = to_local(place<Tensor<float, Shape<2, 2, 5, 6>, Plane, R, S2>>(mesh, w1));
    const GroupedMlp mlp(GroupedLinear(reshape(pairs, LocalShape<2, dyn, 6>{gate_and_up(features)})),
                         GroupedLinear(to_local(place<Tensor<float, Shape<2, 6, 5>, Plane, R, S2>>(mesh, w2))));
    const auto term = mlp(place<LocalOf<float, dyn, 6>>(mesh, a), counts);
    const Dense hidden = swiglu(reshape(grouped(a, reshape(w1, {2, 10, 6}), counts), {7, 2, 5}));
    expect(from_local<R, P>(mesh, Shape<7, 6>{}, typed<LocalOf<float, dyn, 6>>(term)), grouped(hidden, w2, counts));
  });
}

TEST_CASE("FC1's outputs must be twice FC2's inputs, with run-time sizes too") {
  on_planes([](Plane mesh) {
    Expect expect(mesh);
    const Local<dyn> hidden{3};
    const Layer fc2(mesh, 2, hidden, Local<dyn>{4});
    expect.exactly(fc2.weight, ref::integers({2, 3, 4}, 0, 0, 1));
    const Layer wide(mesh, 2, Local<dyn>{16}, hidden);
    const Layer more(mesh, 3, Local<dyn>{8}, hidden);
    constexpr const char* words = refusal<op::grouped_mlp, LocalOf<float, 2, 16, 3>, LocalOf<float, 2, 3, 4>>;
    expect.refusal([&] { (void)GroupedMlp(wide, fc2); }, {words, "given 16, expected 8"});
    expect.refusal([&] { (void)GroupedMlp(more, fc2); }, {"extent 3, other extent 2"});
  });
}

}  // namespace
