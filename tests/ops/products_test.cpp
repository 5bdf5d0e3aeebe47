// Tests linear and matmul: which splits carry over, which leave a Partial sum, and how element types mix.
#include "support/expect.hpp"

namespace {

using namespace typeshard;
using namespace support;
namespace ref = reference;
using ref::integers;
using ref::sample;

using Whole = Matrix<R, R>;
template <Index... E>
using Fixed = Tensor<float, Shape<E...>, Plane, R, R>;

static_assert(!allowed<op::linear<>, Matrix<R, S0>, Matrix<R, S0>> &&
              !allowed<op::linear<>, Matrix<R, S1>, Matrix<R, S0>>);
static_assert(!allowed<op::linear<>, Matrix<S1, R>, Matrix<R, S1>> &&
              !allowed<op::linear<>, Matrix<R, P>, Matrix<R, S0>>);
static_assert(!allowed<op::linear<>, Matrix<R, P>, Matrix<R, P>> &&
              !allowed<op::linear<>, Matrix<R, Partial<Max>>, Whole>);
static_assert(!allowed<op::linear<>, Whole, Whole, Vector<R, P>> && !allowed<op::linear<>, Whole, Whole, Whole>);
static_assert(!allowed<op::linear<>, Fixed<5, 7>, Fixed<7, 5>> && !allowed<op::linear<>, Fixed<5, 7>, Fixed<5, 1>>);
static_assert(!allowed<op::linear<3>, Whole, Batch<R, R>> && !allowed<op::linear<0>, Whole, Whole>);
static_assert(!allowed<op::linear<>, Fixed<2, 2, 2, 2, 2>, Fixed<2, 2, 2, 2>>);
static_assert(!allowed<op::linear<>, Whole, Matrix<R, R, double>> &&
              !allowed<op::linear<>, Whole, Matrix<R, R, Index>>);
static_assert(!allowed<op::matmul, Fixed<5, 7>, Fixed<5, 7>> && !allowed<op::matmul, Fixed<>, Whole>);
static_assert(!allowed<op::matmul, Fixed<2, 5, 7>, Fixed<3, 7, 5>> && !allowed<op::matmul, Fixed<5, 1>, Fixed<7, 5>>);

TEST_CASE("linear keeps split rows and outputs, and leaves split inputs Partial") {
  on_planes([](Plane mesh) {
    Expect expect(mesh);
    for (const Sizes& size : {Sizes{5, 7, 5}, {1, 1, 1}, {0, 3, 2}, {3, 0, 2}, {3, 2, 0}, {19, 18, 35}}) {
      const Dense a = sample({size[0], size[2]}, 1);
      const Dense w = sample({size[1], size[2]}, 2);
      const Dense b = sample({size[1]}, 3);
      const Dense product = linear(a, w);
      const auto rows = place<Matrix<S0, R>>(mesh, a);
      const auto inputs = place<Matrix<S0, S1>>(mesh, a);
      const auto by_output = place<Matrix<R, S0>>(mesh, w);
      const auto by_input = place<Matrix<R, S1>>(mesh, w);
      const auto whole = place<Whole>(mesh, w);
      const auto bias = place<Vector<R, R>>(mesh, b);
      expect.exactly(typed<Matrix<S0, S1>>(linear(rows, by_output)), product);
      expect.exactly(typed<Matrix<S0, S1>>(linear(rows, by_output, bias)), product + b);
      expect.exactly(typed<Matrix<S0, P>>(linear(inputs, by_input, bias)), product + b);
      expect.exactly(typed<Matrix<S0, P>>(linear(rows, by_input)), product);
      expect.exactly(typed<Matrix<S0, P>>(linear(inputs, whole, place<Vector<R, P>>(mesh, b))), product + b);
      expect.exactly(typed<Matrix<S0, P>>(linear(place<Matrix<S0, P>>(mesh, a), whole, bias)), product + b);
      expect.exactly(typed<Matrix<P, P>>(linear(place<Matrix<Shard<1, 1>, S1>>(mesh, a), by_input, bias)), product + b);
    }
  });
}

TEST_CASE("linear takes several input or output dimensions, or none") {
  on_planes([](Plane mesh) {
    Expect expect(mesh);
    const Dense a = sample({2, 5, 6}, 1);
    const Dense q = sample({3, 2, 4, 6}, 2);
    const Dense o = sample({6, 3, 2, 4}, 3);
    const auto x = place<Tensor<float, Shape<2, dyn, 6>, Plane, S1, R>>(mesh, a);
    const auto heads = linear(x, place<Tensor<float, Shape<3, 2, 4, 6>, Plane, R, S0>>(mesh, q));
    expect.exactly(typed<Tensor<float, Shape<2, dyn, 3, 2, 4>, Plane, S1, S2>>(heads), linear(a, q));
    const auto out = linear<3>(heads, place<Tensor<float, Shape<6, 3, 2, 4>, Plane, R, S1>>(mesh, o));
    expect.exactly(typed<Tensor<float, Shape<2, dyn, 6>, Plane, S1, P>>(out), linear(linear(a, q), o, 3));

    const Dense v = sample({5}, 4);
    const auto split = place<Vector<R, S0>>(mesh, v);
    const auto shift = place<Scalar<R, R>>(mesh, ref::scalar(100));
    expect.exactly(typed<Scalar<R, P>>(linear(split, split, shift)), linear(v, v) + ref::scalar(100));
    expect.refusal([&] { linear(x, split); }, {"extents differ", "in linear: dimension 0, extent 5, other extent 6"});
  });
}

TEST_CASE("matmul broadcasts batches and takes vectors") {
  on_planes([](Plane mesh) {
    Expect expect(mesh);
    for (const Sizes& size : {Sizes{3, 5, 7, 4}, {1, 1, 1, 1}, {0, 2, 2, 2}, {2, 3, 0, 2}, {2, 10, 9, 17}}) {
      const Dense a = sample({size[0], size[1], size[2]}, 1);
      const Dense b = sample({size[0], size[2], size[3]}, 2);
      const Dense left = sample({size[1], size[2]}, 3);
      const Dense right = sample({size[2], size[3]}, 4);
      const Dense v = sample({size[2]}, 5);
      const auto x = place<Batch<S0, R>>(mesh, a);
      const auto y = place<Batch<R, S2>>(mesh, b);
      const auto vector = place<Vector<R, S0>>(mesh, v);
      expect.exactly(typed<Batch<S0, S2>>(matmul(x, y)), matmul(a, b));
      expect.exactly(typed<Batch<S0, P>>(matmul(x, place<Matrix<R, S0>>(mesh, right))), matmul(a, right));
      expect.exactly(typed<Batch<S1, S2>>(matmul(place<Matrix<S0, R>>(mesh, left), y)), matmul(left, b));
      expect.exactly(typed<Matrix<S0, P>>(matmul(x, vector)), matmul(a, v));
      expect.exactly(typed<Matrix<S0, P>>(matmul(vector, place<Batch<S0, S1>>(mesh, b))), matmul(v, b));
      expect.exactly(typed<Scalar<R, P>>(matmul(vector, vector)), matmul(v, v));
    }
    const Dense a = sample({3, 1, 2, 4}, 1);
    const Dense b = sample({5, 4, 3}, 2);
    const auto x = place<Tensor<float, Shape<3, 1, 2, 4>, Plane, S0, R>>(mesh, a);
    const auto y = place<Batch<R, S0>>(mesh, b);
    expect.exactly(typed<Tensor<float, Shape<3, dyn, 2, dyn>, Plane, S0, S1>>(matmul(x, y)), matmul(a, b));
    expect.refusal([&] { matmul(y, y); }, {"in matmul: dimension 1, extent 4, other extent 3"});
  });
}

TEST_CASE("a product has its first operand's element type") {
  on_planes([](Plane mesh) {
    Expect expect(mesh);
    const Dense a = integers({5, 9}, 1, -3, 4);
    const Dense w = integers({7, 9}, 2, -3, 4);
    const Dense b = integers({7}, 3, -9, 9);
    const auto halves = place<Matrix<R, S1, f16>>(mesh, w);
    const auto bias = place<Vector<R, R, bf16>>(mesh, b);
    expect.exactly(typed<Matrix<S0, P, bf16>>(linear(place<Matrix<S0, S1, bf16>>(mesh, a), halves, bias)),
                   linear(a, w) + b);
    const auto n = place<Matrix<S0, R, Index>>(mesh, a);
    const auto shift = place<Vector<R, R, Index>>(mesh, b);
    expect.exactly(typed<Matrix<S0, P, Index>>(linear(n, place<Matrix<R, S1, long long>>(mesh, w), shift)),
                   linear(a, w) + b);
    const auto x = place<LocalOf<float, dyn, 9>>(mesh, a);
    expect.exactly(typed<LocalOf<float, dyn, 7>>(linear(x, place<LocalOf<float, 7, 9>>(mesh, w))), linear(a, w));
  });
}

}  // namespace
