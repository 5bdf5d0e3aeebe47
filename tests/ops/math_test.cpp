// The typed forms of the mathematical functions, statistics and masks. op_db_test.py compares them with PyTorch.
#include <cmath>
#include <cstdint>

#include "support/gradients.hpp"

namespace {

using namespace typeshard;
using namespace support;
namespace ref = reference;

using Tiled = Matrix<S0, S1>;
using Flags = Matrix<S0, S1, std::int32_t>;

static_assert(!allowed<op::sin, Matrix<P, R>> && !allowed<op::floor, Matrix<P, R>> && !allowed<op::rsqrt, Flags>);
static_assert(!allowed<op::pow, Matrix<P, R>, float> && !allowed<op::clamp, Matrix<P, R>, float, float>);
static_assert(!allowed<op::maximum, Matrix<P, R>, Tiled> && !allowed<op::logical_not, Matrix<P, R>>);
static_assert(!allowed<op::var<1>, Matrix<P, R>> && !allowed<op::logsumexp<2>, Tiled> && !allowed<op::norm<>, Flags>);
static_assert(!allowed<op::sort<1>, Tiled> && allowed<op::sort<1>, Matrix<S0, R>>);
static_assert(allowed<op::cumsum<1>, Matrix<P, S1>> && allowed<op::tril, Matrix<P, S1>> &&
              !allowed<op::tril, Vector<R, R>>);
static_assert(!allowed<op::one_hot<>, Tiled, Index> && !allowed<op::arange<float, P, R>, Plane>);

TEST_CASE("elementary functions agree with the C library on uneven and empty pieces") {
  on_planes([](Plane mesh) {
    Expect expect(mesh);
    const Dense a = truncate(smooth({5, 37}, 1) * ref::scalar(640)) / ref::scalar(64), b = abs(a) + ref::scalar(0.25);
    const auto x = place<Tiled>(mesh, a), y = place<Tiled>(mesh, b);
    expect(typed<Tiled>(sin(x)), map(a, [](double v) { return std::sin(v); }));
    expect(cos(x), map(a, [](double v) { return std::cos(v); }));
    expect(erf(x), map(a, [](double v) { return std::erf(v); }));
    expect(log1p(y), map(b, [](double v) { return std::log1p(v); }));
    expect(rsqrt(y), ref::scalar(1) / sqrt(b));
    expect(softplus(x, 2), log(ref::scalar(1) + exp(a + a)) / ref::scalar(2));
    expect.exactly(floor(x), map(a, [](double v) { return std::floor(v); }));
    expect.exactly(round(x), map(a, [](double v) { return std::nearbyint(v); }));
    expect(pow(y, 1.5), b * sqrt(b));
    expect(pow(2, x), map(a, [](double v) { return std::exp2(v); }));
    expect.exactly(maximum(x, y * 0.5), zip(a, b / ref::scalar(2), [](double u, double v) { return std::fmax(u, v); }));
    expect.exactly(minimum(0, x), a - relu(a));
    expect.exactly(clamp(x, -1, y), where(a < ref::scalar(-1), ref::scalar(-1), a));
    expect.exactly(where(x < 0, 0, x), relu(a));
    expect.exactly(where(x < 0, 1.0F, 0.0F), a < ref::scalar(0));
    expect.exactly(typed<Flags>(isfinite(log(x))), ref::scalar(0) < a);
  });
}

TEST_CASE("logical operations, any and all") {
  on_planes([](Plane mesh) {
    Expect expect(mesh);
    const auto a = place<Flags>(mesh, {{2, 2}, {0, 0, 3, -1}}), b = place<Flags>(mesh, {{2, 2}, {0, 2, 0, 1}});
    expect.exactly(logical_and(a, b), {{2, 2}, {0, 0, 0, 1}});
    expect.exactly(logical_or(a, b), {{2, 2}, {0, 1, 1, 1}});
    expect.exactly(logical_xor(a, b), {{2, 2}, {0, 1, 1, 0}});
    expect.exactly(logical_not(a), {{2, 2}, {1, 1, 0, 0}});
    expect.exactly(typed<Vector<S0, Partial<Max>, std::int32_t>>(any<1>(a)), {{2}, {0, 1}});
    expect.exactly(typed<Vector<Partial<Min>, S0, std::int32_t>>(all<0>(b)), {{2}, {0, 1}});
    const auto none = place<Flags>(mesh, {{0, 2}, {}});
    CHECK(item(all(none)) == 1);
    CHECK(item(any(none)) == 0);
  });
}

TEST_CASE("statistics along a split dimension exchange a few numbers a row") {
  on_planes([](Plane mesh) {
    Expect expect(mesh);
    const Dense a = ref::sample({5, 3}, 1), centred = a - reshape(mean(a, 1), {5, 1});
    const auto x = place<Tiled>(mesh, a);
    const Traffic one{mesh.size(tp{}) > 1 ? 1 : 0, any_bytes};
    expect(typed<Vector<S0, R>>(logsumexp<1>(x)), log(sum(exp(a), 1)), one);
    expect(var<-1>(x), sum(centred * centred, 1) / ref::scalar(2), one);
    expect(var<1>(x, Correction{0}), mean(centred * centred, 1), one);
    expect(norm<1>(x, 1), sum(abs(a), 1), one);
    expect(norm(x), sqrt(sum(flatten(a * a), 0)), {mesh.size() > 1 ? 1 : 0, any_bytes});
    expect(typed<Tiled>(log_softmax<1>(x)), log_softmax(a, 1), one);
    expect.exactly(argmin<1>(x), argmax(a * ref::scalar(-1), 1), one);
    expect(typed<Tiled>(cumsum<1>(x)), matmul(a, {{3, 3}, {1, 1, 1, 0, 1, 1, 0, 0, 1}}), one);

    const auto [values, indices] = sort<1>(place<Matrix<S0, R>>(mesh, a), SortOrder::descending);
    expect.exactly(values, top_values(a, 1, 3));
    expect.exactly(indices, top_indices(a, 1, 3));

    const auto targets = place<Vector<S0, R, Index>>(mesh, {{5}, {2, 0, -100, 1, 1}});
    const Dense picked{{5, 3}, {0, 0, -1, -1, 0, 0, 0, 0, 0, 0, -1, 0, 0, -1, 0}};
    expect(typed<Vector<S0, R>>(cross_entropy<LossReduction::none>(x, targets)), sum(log_softmax(a, 1) * picked, 1),
           one);
  });
}

TEST_CASE("16-bit statistics and running sums are rounded once, and have gradients") {
  on_planes([](Plane mesh) {
    const auto x = full<bf16, S0, S1>(mesh, Shape<dyn, dyn>{1, 1024}, 1).requires_grad();
    CHECK(values_of(cumsum<1>(x)).back() == 1024);
    CHECK(float(item(norm(x))) == 32);
    backward(norm(x));
    CHECK(values_of(x.grad()) == Values(1024, 1.0 / 32));
  });
}

TEST_CASE("arange, one_hot, triangles and uniform make each rank's piece alone") {
  on_planes([](Plane mesh) {
    Expect expect(mesh);
    const auto ids = typed<Tensor<Index, Shape<3>, Plane, R, S0>>(arange<Index, R, S0>(mesh, Global<3>{}));
    expect.exactly(one_hot<float>(ids, 4), {{3, 4}, {1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 0}});
    expect.exactly(arange<float, S0, S0>(mesh, 1, -0.1, -0.25), {{5}, {1, 0.75, 0.5, 0.25, 0}});
    expect.exactly(arange<Index, S0, S0>(mesh, 7, 7), {{0}, {}});
    CHECK(mentions(error_of([&] { arange<Index, S0, R>(mesh, 0, 3, 0); }), "a step that leads"));

    const auto x = place<Tiled>(mesh, {{2, 3}, {1, 2, 3, 4, 5, 6}});
    expect.exactly(typed<Tiled>(tril(x)), {{2, 3}, {1, 0, 0, 4, 5, 0}});
    expect.exactly(triu(x, 1), {{2, 3}, {0, 2, 3, 0, 0, 6}});

    const Shape<dyn, dyn> shape{51, 79};
    const Dense drawn{{Index{51} * 79}, values_of(uniform<float, S0, S1>(mesh, shape, Key{7}, -1, 3))};
    CHECK(drawn.values == values_of(uniform<float, R, R>(mesh, shape, Key{7}, -1, 3)));
    CHECK(min(drawn, 0)[0] >= -1);
    CHECK(max(drawn, 0)[0] < 3);
    CHECK(mean(drawn, 0)[0] == doctest::Approx(1).epsilon(0.04));
    CHECK(mean(drawn * drawn, 0)[0] == doctest::Approx(7.0 / 3).epsilon(0.04));
  });
}

}  // namespace
