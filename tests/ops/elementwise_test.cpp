// Tests arithmetic, comparisons, selection and activations in every kind of placement.
#include "support/expect.hpp"

namespace {

using namespace typeshard;
using namespace support;
namespace ref = reference;
using ref::sample;
using ref::scalar;

using Tiled = Matrix<S0, S1>;
using Whole = Matrix<R, R>;
using Pending = Matrix<S0, P>;
using Flags = Matrix<S0, S1, std::int32_t>;
using Peak = Matrix<R, Partial<Max>>;
template <Index Rows, Index Columns, class Dp = R, class Tp = R>
using Fixed = Tensor<float, Shape<Rows, Columns>, Plane, Dp, Tp>;

static_assert(allowed<op::add, Tiled, Whole> && allowed<op::add, Matrix<S0, R>, Matrix<R, S1>>);
static_assert(!allowed<op::add, Tiled, Matrix<S1, S0>> && !allowed<op::add, Matrix<S0, R>, Matrix<R, S0>>);
static_assert(allowed<op::add, Matrix<S0, S0>, Matrix<S0, R>> && !allowed<op::add, Matrix<S0, S0>, Matrix<R, S0>>);
static_assert(!allowed<op::add, Matrix<S0, S0>, Matrix<Shard<0, 1>, S0>>);
static_assert(!allowed<op::add, Whole, Matrix<R, R, double>> && !allowed<op::add, Whole, LocalOf<float, dyn, dyn>>);
static_assert(!allowed<op::add, Fixed<5, 7>, Fixed<5, 6>> && allowed<op::add, Fixed<5, 7>, Fixed<5, 1>>);
static_assert(!allowed<op::add, Fixed<5, 7>, Fixed<5, 1, R, S1>>);
static_assert(allowed<op::add, Flags, int> && !allowed<op::add, Flags, double> && !allowed<op::less, float, Flags>);
static_assert(allowed<op::relu, Flags> && !allowed<op::exp, Flags> && !allowed<op::where, Tiled, Tiled, Tiled>);

static_assert(allowed<op::multiply, Pending, Whole> && !allowed<op::multiply, Pending, Pending>);
static_assert(allowed<op::divide, Pending, Whole> && !allowed<op::divide, Whole, Pending>);
static_assert(!allowed<op::divide, Matrix<R, P, Index>, int> && !allowed<op::divide, float, Pending>);
static_assert(!allowed<op::add, Pending, Tiled> && !allowed<op::less, Pending, float>);
static_assert(!allowed<op::relu, Pending> && !allowed<op::silu, Pending> && !allowed<op::gelu, Pending>);
static_assert(!allowed<op::gelu_tanh, Pending> && !allowed<op::exp, Pending> && !allowed<op::log, Pending>);
static_assert(!allowed<op::sqrt, Pending> && !allowed<op::tanh, Pending> && !allowed<op::sigmoid, Pending>);
static_assert(!allowed<op::add, Peak, float> && !allowed<op::negate, Peak> && !allowed<op::multiply, Peak, float>);
static_assert(!allowed<op::add, Matrix<P, R>, Peak> && !allowed<op::where, Matrix<R, P, Index>, Whole, Whole>);
static_assert(!allowed<op::swiglu, Fixed<3, 7>> && !allowed<op::swiglu, Fixed<2, 7, R, S0>>);

static_assert(allowed<op::assign<op::add>, Pending, Whole> && !allowed<op::assign<op::add>, Whole, Pending>);
static_assert(!allowed<op::assign<op::add>, Whole, Tiled> && !allowed<op::assign<op::add>, Fixed<5, 1>, Fixed<5, 7>>);
static_assert(!allowed<op::assign<op::multiply>, Pending, Pending> && !std::equality_comparable<Whole>);

TEST_CASE("a compound assignment gives its handle a new value of the same type") {
  on_planes([](Plane mesh) {
    Expect expect(mesh);
    const Dense a = sample({5, 7}, 1);
    const Dense b = sample({5, 7}, 2);
    const auto before = place<Tiled>(mesh, a);
    auto x = before;
    (x += place<Whole>(mesh, b)) *= x;
    x -= 3;
    x /= 2;
    expect.exactly(x, ((a + b) * (a + b) - scalar(3)) / scalar(2));
    expect.exactly(before, a);

    auto column = place<Fixed<5, 1>>(mesh, sample({5, 1}, 3));
    expect.refusal([&] { column += place<Whole>(mesh, b); }, {"extent 7, other extent 1", "elementwise_test.cpp"});

    auto w = before.requires_grad();
    expect.refusal([&] { w -= 0.5F * w.grad(); }, {"cannot update a parameter", "redistribute_into(w, w - step)"});
    x = clone(w);
    x *= w;
    backward(sum(x));
    expect.exactly(w.grad(), a + a);
    const NoGrad scope(mesh);
    expect.refusal([&] { w -= w.grad(); }, {"cannot update a parameter"});
    redistribute_into(w, w - w.grad());
    expect.exactly(before, scalar(0) - a);
  });
}

TEST_CASE("arithmetic and comparisons on even, short and empty pieces") {
  on_planes([](Plane mesh) {
    Expect expect(mesh);
    for (const Sizes& shape : {Sizes{5, 37}, Sizes{1, 1}, Sizes{0, 3}, Sizes{2, 0}}) {
      const Dense a = sample(shape, 1);
      const Dense b = sample(shape, 2);
      const auto x = place<Tiled>(mesh, a);
      const auto y = place<Tiled>(mesh, b);
      expect.exactly(typed<Tiled>(x + y), a + b);
      expect.exactly(x - y, a - b);
      expect.exactly(x * y, a * b);
      expect(x / y, a / b);
      expect.exactly(typed<Tiled>(-x), a * scalar(-1));
      expect.exactly(typed<Flags>(x < y), a < b);
      expect.exactly(x <= y, a <= b);
      expect.exactly(x > y, b < a);
      expect.exactly(x >= y, b <= a);
      expect.exactly(equal(x, y), equal(a, b));
      expect.exactly(not_equal(x, y), not_equal(a, b));
      expect.exactly(typed<Tiled>(where(x < y, x, y)), where(a < b, a, b));

      expect.exactly(typed<Tiled>(2 + x - 0.5), a + scalar(1.5));
      expect.exactly(3.0F - x * bf16(2), scalar(3) - a * scalar(2));
      expect(1 / x / 4, scalar(0.25) / a);
      expect.exactly(0.125 < x, scalar(0.125) < a);
      expect.exactly(0.125 >= x, a <= scalar(0.125));
      expect.exactly(equal(x, 0.125), equal(a, scalar(0.125)));
    }
  });
}

TEST_CASE("an operand is sliced to fit where every rank holds what it needs") {
  on_planes([](Plane mesh) {
    Expect expect(mesh);
    const Dense a = sample({5, 7}, 1);
    const Dense b = sample({5, 7}, 2);
    using Reversed = Matrix<Shard<0, 1>, S0>;
    expect.exactly(typed<Tiled>(place<Whole>(mesh, a) - place<Tiled>(mesh, b)), a - b);
    expect.exactly(typed<Tiled>(place<Matrix<S0, R>>(mesh, a) - place<Matrix<R, S1>>(mesh, b)), a - b);
    expect.exactly(typed<Matrix<S0, S0>>(place<Matrix<S0, R>>(mesh, a) - place<Matrix<S0, S0>>(mesh, b)), a - b);
    expect.exactly(typed<Reversed>(place<Reversed>(mesh, a) - place<Matrix<R, S0>>(mesh, b)), a - b);
  });
}

TEST_CASE("a missing dimension and an unsplit static 1 broadcast") {
  on_planes([](Plane mesh) {
    Expect expect(mesh);
    const Dense a = sample({5, 7}, 1);
    const Dense row = sample({7}, 2);
    const Dense column = sample({5, 1}, 3);
    const auto x = place<Tiled>(mesh, a);
    const auto c = place<Fixed<dyn, 1, S0>>(mesh, column);
    const auto r = place<Vector<R, S0>>(mesh, row);
    expect.exactly(typed<Tiled>(x - r), a - row);
    expect.exactly(typed<Tiled>(c - x), column - a);
    expect.exactly(typed<Tiled>(c * r), column * row);
    expect.exactly(typed<Fixed<dyn, 1, S0>>(c * c), column * column);
    expect.exactly(typed<Fixed<5, 7, S0, S1>>(x + place<Fixed<5, 7>>(mesh, a)), a + a);
    expect.exactly(where(r > 0, c, place<Scalar<R, R>>(mesh, scalar(9))), where(scalar(0) < row, column, scalar(9)));

    const Dense big = sample({2, 3, 1, 5, 2, 3}, 4);
    const Dense small = sample({3, 2, 1, 2, 1}, 5);
    const auto six = place<Tensor<float, Shape<2, 3, 1, dyn, 2, 3>, Plane, S1, Shard<3>>>(mesh, big);
    const auto five = place<Tensor<float, Shape<3, 2, 1, 2, 1>, Plane, R, R>>(mesh, small);
    expect.exactly(typed<Tensor<float, Shape<2, 3, 2, dyn, 2, 3>, Plane, S1, Shard<3>>>(six - five), big - small);

    // A dynamic extent that happens to be 1 would broadcast on some inputs and not on others.
    const auto narrow = place<Whole>(mesh, column);
    expect.refusal([&] { x + narrow; }, {refusal<op::add, Fixed<5, 7>, Fixed<5, 6>>, "in add", "dimension 1"});
    expect.refusal([&] { equal(x, narrow); }, {"in equal: dimension 1, extent 1, other extent 7"});
    expect.refusal([&] { where(x < 0, x, narrow); }, {"in where", "extent 1, other extent 7"});
  });
}

TEST_CASE("a Partial sum admits what is linear, and counts anything added to it once") {
  on_planes([](Plane mesh) {
    Expect expect(mesh);
    const Dense a = sample({5, 7}, 1);
    const Dense b = sample({5, 7}, 2);
    const auto p = place<Pending>(mesh, a);
    const auto whole = place<Whole>(mesh, b);
    expect.exactly(typed<Pending>(p + place<Pending>(mesh, b)), a + b);
    expect.exactly(typed<Pending>(p + whole), a + b);
    expect.exactly(whole - p, b - a);
    expect.exactly(typed<Matrix<P, P>>(place<Matrix<P, R>>(mesh, a) - place<Matrix<R, P>>(mesh, b)), a - b);
    expect.exactly(typed<Pending>(whole * p), a * b);
    expect(p / whole, a / b);
    expect.exactly(-p, a * scalar(-1));
    expect.exactly(10 - (p * 3 + 1) / 2, scalar(10) - (a * scalar(3) + scalar(1)) / scalar(2));
    expect.exactly(place<Matrix<P, P>>(mesh, a) - 7, a - scalar(7));
    expect.exactly(typed<Pending>(where(whole < 0, p, whole)), where(b < scalar(0), a, b));
  });
}

TEST_CASE("activations and elementary functions, with NaN and infinities") {
  on_planes([](Plane mesh) {
    Expect expect(mesh);
    Dense a = sample({5, 37}, 1);
    a.values[3] = ref::not_a_number;
    a.values[36] = ref::infinity;
    a.values[90] = -ref::infinity;
    a.values[184] = 0;
    const auto x = place<Tiled>(mesh, a);
    expect.exactly(typed<Tiled>(relu(x)), relu(a));
    expect(typed<Tiled>(silu(x)), silu(a));
    expect(gelu(x), gelu(a));
    expect(gelu_tanh(x), gelu_tanh(a));
    expect(exp(x), exp(a));
    expect(log(x), log(a));
    expect(sqrt(x), sqrt(a));
    expect(tanh(x), tanh(a));
    expect(sigmoid(x), sigmoid(a));
    expect.exactly(x + -x, a + a * scalar(-1));
    expect.exactly(x <= ref::infinity, a <= scalar(ref::infinity));
    expect.exactly(not_equal(x, x), not_equal(a, a));
    expect.exactly(where(equal(x, x), x, x * 0 + 1), where(equal(a, a), a, a));

    const Dense pairs = sample({5, 2, 37}, 2);
    expect(typed<Tiled>(swiglu(place<Batch<S0, S2>>(mesh, pairs))), swiglu(pairs));
    const auto triples = place<Batch<S0, S2>>(mesh, sample({5, 3, 4}, 2));
    expect.refusal([&] { swiglu(triples); }, {"in swiglu: dimension 1, extent 3, expected 2"});
  });
}

TEST_CASE("an operator's error cites the line of the operator") {
  on_mesh<Plane>({1, 2}, [](Plane mesh) {
    const auto x = place<Whole>(mesh, sample({2, 3}, 1));
    const auto y = place<Whole>(mesh, sample({4, 3}, 1));
    const Whole empty;
    const auto cites = [](const std::string& message, int line) {
      return message.ends_with(std::string(__FILE__) + ":" + std::to_string(line));
    };
    CHECK(cites(error_of([&] { x / y; }), __LINE__));
    CHECK(cites(error_of([&] { return x >= y; }), __LINE__));
    CHECK(cites(error_of([&] { 2 * empty; }), __LINE__));
    CHECK(cites(error_of([&] { 2.5 - empty; }), __LINE__));
    CHECK(cites(error_of([&] { empty + 2; }), __LINE__));
    CHECK(cites(error_of([&] { -empty; }), __LINE__));
  });
}

TEST_CASE("local tensors take the same operations, with sizes of their own on each rank") {
  on_planes([](Plane mesh) {
    Expect expect(mesh);
    using Rows = LocalOf<float, dyn, 3>;
    const Dense a = sample({mesh.rank(), 3}, mesh.rank());
    const Dense b = sample({3}, 9);
    const auto x = place<Rows>(mesh, a);
    const auto y = place<LocalOf<float, 3>>(mesh, b);
    expect(typed<Rows>(silu(x * y) + mesh.rank()), silu(a * b) + scalar(mesh.rank()));
    expect.exactly(typed<LocalOf<std::int32_t, dyn, 3>>(x < y), a < b);
  });
}

}  // namespace
