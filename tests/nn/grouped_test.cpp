// Tests the rank-local layers over ragged groups of rows.
#include "support/gradients.hpp"
#include "typeshard/experts.hpp"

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
static_assert(allowed<op::scaled_swiglu<Halves>, Rows, NoScale> && !allowed<op::scaled_swiglu<Halves>, Rows, float>);
static_assert(!allowed<op::scaled_swiglu<Halves>, LocalOf<float, 4, 8>, LocalOf<float, 1>>);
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
    const auto pairs = to_local(place<Tensor<float, Shape<2, 2, 5, 6>, Plane, R, S2>>(mesh, w1));
    const GroupedMlp mlp(gate_up_linear(pairs),
                         GroupedLinear(to_local(place<Tensor<float, Shape<2, 6, 5>, Plane, R, S2>>(mesh, w2))));
    const auto term = mlp(place<LocalOf<float, dyn, 6>>(mesh, a), counts);
    const Dense hidden = swiglu(reshape(grouped(a, reshape(w1, {2, 10, 6}), counts), {7, 2, 5}));
    expect(from_local<R, P>(mesh, Shape<7, 6>{}, typed<LocalOf<float, dyn, 6>>(term)), grouped(hidden, w2, counts));
  });
}

// Rows of gates and up values in blocks of `block`.
Dense scaled_mlp(const Dense& x, const Dense& fc1, const Dense& fc2, const Dense& scale, const Sizes& counts,
                 Index block) {
  const Index rows = x.shape[0];
  const Index features = fc2.shape[2];
  const Dense pairs = reshape(grouped(x, fc1, counts), {rows, features / block, 2, block});
  return grouped(reshape(swiglu(pairs), {rows, features}) * reshape(scale, {rows, 1}), fc2, counts);
}

template <class Pairs, class Path>
void check_scaled_mlp(const Line& mesh) {
  using X = LocalOf<double, dyn, dyn>;
  using W = LocalOf<double, dyn, dyn, dyn>;
  using Scale = LocalOf<double, dyn>;
  const Sizes counts{2, 0, 1};
  check_gradients<X, W, W, Scale>(
      mesh, {smooth({3, 2}, 1), smooth({3, 12, 2}, 2), smooth({3, 2, 6}, 3), smooth({3}, 4)},
      [&](const X& x, const W& fc1, const W& fc2, const Scale& scale) {
        const GroupedLinear<double, dyn, dyn, Device, Pairs> first(fc1);
        const GroupedMlp mlp(first, GroupedLinear(fc2), Path{});
        static_assert(decltype(mlp)::is_fused == std::same_as<Path, Fused>);
        return mlp(x, counts, scale);
      },
      [&](const Denses& in) {
        return scaled_mlp(in[0], in[1], in[2], in[3], counts, Pairs::block > 0 ? Pairs::block : 6);
      });
}

TEST_CASE("a scaled MLP and its gradients match the reference, fused or not, in either layout") {
  on_mesh<Line>({1}, [](Line mesh) {
    check_scaled_mlp<Halves, Fused>(mesh);
    check_scaled_mlp<Halves, Unfused>(mesh);
    check_scaled_mlp<Interleaved<3>, Fused>(mesh);
    check_scaled_mlp<Interleaved<3>, Unfused>(mesh);
  });
}

TEST_CASE("at inference the fused path gives the same values over many tiles, and a CPU never holds FC1's output") {
  on_mesh<Line>({1}, [](Line mesh) {
    const Sizes counts{1, 0, 800};
    const auto x = normal<float, R>(mesh, Shape<dyn, dyn>{801, 3}, Key{1});
    const auto scale = to_local(normal<float, R>(mesh, Shape<dyn>{801}, Key{2}));
    const auto pairs = to_local(normal<float, R>(mesh, Shape<dyn, dyn, 2, 32, dyn>{3, 7, 3}, Key{3}));
    const GroupedLinear fc2(to_local(normal<float, R>(mesh, Shape<dyn, dyn, dyn>{3, 2, 224}, Key{4})));
    const auto interleaved = gate_up_linear(pairs);
    const auto halves = gate_up_linear(reshape(transpose<1, 2>(pairs), LocalShape<dyn, 2, dyn, dyn>{3, 224, 3}));
    const Values first = values_of(GroupedMlp(interleaved, fc2)(to_local(x), counts, scale));
    const Values second = values_of(GroupedMlp(halves, fc2)(to_local(x), counts, scale));
    if (std::same_as<Device, Cpu>) CHECK(mesh.memory().peak_bytes < 801 * 448 * 4 / 2);
    const Values unfused = values_of(GroupedMlp(halves, fc2, Unfused{})(to_local(x), counts, scale));
    expect_close(first, unfused, 1e-5);
    expect_close(second, unfused, 1e-5);
  });
}

TEST_CASE("16-bit rows are gated in fp32, and a scale of the wrong length is refused") {
  on_mesh<Line>({1}, [](Line mesh) {
    Expect expect(mesh);
    const Dense a = sample({3, 38}, 1);
    const Dense scale = sample({3}, 2);
    const auto x = place<LocalOf<bf16, dyn, dyn>>(mesh, a);
    const Dense gated = swiglu(reshape(a, {3, 2, 19}));
    expect(scaled_swiglu(x, NoScale{}), gated);
    expect(scaled_swiglu(x, place<LocalOf<float, dyn>>(mesh, scale)), gated * reshape(scale, {3, 1}));
    const auto one = place<LocalOf<float, dyn>>(mesh, sample({1}, 2));
    expect.refusal([&] { scaled_swiglu(x, one); }, {"one scale for each row", "given 1, expected 3"});
    expect.refusal([&] { scaled_swiglu<Interleaved<2>>(x, NoScale{}); }, {"whole blocks", "extent 38, expected 4"});
    const GroupedMlp mlp(Layer(mesh, 1, Local<dyn>{4}, Local<dyn>{2}), Layer(mesh, 1, Local<dyn>{2}, Local<dyn>{2}));
    const auto rows = place<Rows>(mesh, sample({3, 2}, 1));
    expect.refusal([&] { mlp(rows, Sizes{3}, one); }, {"one scale for each row", "given 1, expected 3"});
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
