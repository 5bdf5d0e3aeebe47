// Tests the small conveniences: constants, item, abs, unsqueeze and squeeze, and data from a container.
#include <array>
#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

#include "support/gradients.hpp"

namespace {

using namespace typeshard;
using namespace support;
namespace ref = reference;
using ref::sample;

using Tiled = Matrix<S0, S1>;
template <Index... E>
using Fixed = Tensor<float, Shape<E...>, Plane, S0, R>;

static_assert(!allowed<op::abs, Matrix<P, R>> && !allowed<op::item, Fixed<2>> && allowed<op::item, Fixed<1, dyn>>);
static_assert(!allowed<op::ones<float, P, R>, Plane, Shape<3>> &&
              !allowed<op::full<Index, R, R>, Plane, Shape<3>, double>);
static_assert(!allowed<op::unsqueeze<3>, Tiled> && !allowed<op::unsqueeze<-4>, Tiled> &&
              !allowed<op::unsqueeze<0>, Fixed<1, 1, 1, 1, 1, 1>>);
static_assert(!allowed<op::squeeze<0>, Fixed<1, 1>> && !allowed<op::squeeze<1>, Fixed<1, 2>>);

TEST_CASE("full, ones and distribute from a container fill uneven and empty pieces") {
  on_planes([](Plane mesh) {
    Expect expect(mesh);
    const Shape<dyn, dyn> shape{3, 2};
    expect.exactly(typed<Tiled>(ones<float, S0, S1>(mesh, shape)), {{3, 2}, Values(6, 1)});
    expect.exactly(full<bf16, R, S0>(mesh, shape, -2.5), {{3, 2}, Values(6, -2.5)});
    expect.exactly(full<Index, S1, S1>(mesh, shape, 7), {{3, 2}, Values(6, 7)});
    CHECK(mentions(error_of([&] { full<std::uint32_t, R, R>(mesh, shape, -1); }), "in full"));

    std::vector<float> data{1, 2, 3, 4, 5, 6};
    const Dense whole{{3, 2}, {1, 2, 3, 4, 5, 6}};
    expect.exactly(typed<Tiled>(distribute<S0, S1>(mesh, shape, data)), whole);
    expect.exactly(distribute<S0, S1>(mesh, shape, std::span(data)), whole);
    expect.refusal([&] { distribute<S0, S1>(mesh, shape, std::array<float, 7>{}); }, {"given 7, expected 6"});
  });
}

TEST_CASE("item gives every rank the one element, wherever it lies") {
  on_planes([](Plane mesh) {
    const auto x = place<Tiled>(mesh, {{3, 2}, {1, 2, 3, 4, 5, 6}});
    CHECK(item(sum(x)) == 21);
    CHECK(item(place<Tiled>(mesh, {{1, 1}, {-4}})) == -4);
    CHECK(mentions(error_of([&] { item(x); }), "given 6"));
    CHECK(mentions(error_of([&] { item(place<Tiled>(mesh, {{1, 0}, {}})); }), "given 0"));
  });
}

TEST_CASE("abs, and its slope, which is 0 at 0") {
  on_planes([](Plane mesh) {
    Expect expect(mesh);
    Dense a = sample({5, 37}, 1);
    expect.exactly(abs(place<Matrix<S0, S1, std::int32_t>>(mesh, truncate(a))), abs(truncate(a)));
    a.values[3] = ref::not_a_number;
    a.values[90] = -ref::infinity;
    expect.exactly(typed<Tiled>(abs(place<Tiled>(mesh, a))), abs(a));
    const Dense large{{1, 2}, {4e9, 0}};
    expect.exactly(abs(place<Matrix<S0, S1, std::uint32_t>>(mesh, large)), large);
    CHECK(!std::signbit(item(abs(full<float, R, R>(mesh, Shape<>{}, -0.0)))));

    const auto x = place<Matrix<S0, S1, bf16>>(mesh, {{1, 3}, {-2, 0, 3}}).requires_grad();
    backward(sum(abs(x) * 2));
    CHECK(values_of(x.grad()) == Values{-2, 0, 2});
  });
}

TEST_CASE("unsqueeze and squeeze keep the splits and the memory, and pass gradients on") {
  on_planes([](Plane mesh) {
    Expect expect(mesh);
    for (const Sizes& shape : {Sizes{5, 3}, {1, 1}, {0, 2}}) {
      const Dense a = sample(shape, 1);
      const auto x = place<Tiled>(mesh, a);
      const auto y = typed<Tensor<float, Shape<dyn, 1, dyn>, Plane, S0, S2>>(unsqueeze<-2>(x));
      expect.exactly(y, reshape(a, {a.shape[0], 1, a.shape[1]}));
      CHECK(y.local().data() == x.local().data());
      expect.exactly(typed<Tiled>(squeeze<1>(y)), a);
      expect.exactly(squeeze<0>(unsqueeze<0>(place<Matrix<P, S0>>(mesh, a))), a);
    }
    const auto rows = place<Matrix<S0, R>>(mesh, sample({5, 3}, 1));
    expect.refusal([&] { squeeze<1>(rows); }, {"squeeze drops", "dimension 1, extent 3"});
    const auto sums = place<Vector<R, R>>(mesh, sample({5}, 1));
    expect.refusal([&] { rows / sums; }, {"lines operands up", "unsqueeze", "extent 5, other extent 3"});
    check_gradients<Matrix<S0, R>>(
        mesh, {smooth({5, 3}, 1)}, [](const auto& x) { return abs(x - unsqueeze<1>(sum<1>(x))); },
        [](const Denses& in) { return abs(in[0] - reshape(sum(in[0], 1), {5, 1})); }, 1e-5);
  });
}

TEST_CASE("a layer of static sizes needs no shape") {
  on_mesh<Plane>({1, 2}, [](Plane mesh) {
    using Column = ColumnParallelLinear<float, 5, 3, Plane, tp>;
    using Gelu = GeluMlp<float, 5, 3, Plane, tp>;
    using Gated = SwiGluMlp<float, 5, 3, Plane, tp>;
    const Shape<5, 3> sizes;
    CHECK(values_of(Column(mesh, Key{1}).weight) == values_of(Column(mesh, sizes, Key{1}).weight));
    CHECK(!Column(mesh, Key{1}, WithBias::no).bias.has_value());
    CHECK(values_of(Gelu(mesh, Key{1}).up.weight) == values_of(Gelu(mesh, sizes, Key{1}).up.weight));
    CHECK(values_of(Gated(mesh, Key{1}).gate_up) == values_of(Gated(mesh, sizes, Key{1}).gate_up));
  });
}

}  // namespace
