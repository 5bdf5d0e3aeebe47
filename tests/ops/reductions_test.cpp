// Tests sums, extrema, softmax and top_k along whole, split and nested dimensions.
#include "support/expect.hpp"

namespace {

using namespace typeshard;
using namespace support;
namespace ref = reference;
using ref::sample;
using ref::scalar;

constexpr double inf = ref::infinity;
constexpr double nan = ref::not_a_number;
constexpr Index candidate_bytes = 16;

using Tiled = Matrix<S0, S1>;
using Nested = Matrix<Shard<1, 1>, S1>;
using Highest = Partial<Max>;
using Lowest = Partial<Min>;
template <Index... E>
using Fixed = Tensor<float, Shape<E...>, Plane, R, R>;

static_assert(allowed<op::sum<>, Matrix<S0, P>> && !allowed<op::max<>, Matrix<S0, P>>);
static_assert(allowed<op::max<>, Matrix<S0, Highest>> && !allowed<op::min<>, Matrix<S0, Highest>>);
static_assert(!allowed<op::sum<0>, Matrix<R, Highest>> && !allowed<op::mean<0>, Matrix<R, Lowest>>);
static_assert(!allowed<op::argmax<0>, Matrix<R, Highest>> && !allowed<op::top_k<0>, Matrix<R, P>, int>);
static_assert(!allowed<op::softmax<0>, Matrix<R, P>> && !allowed<op::softmax<0>, Fixed<>>);
static_assert(!allowed<op::sum<2>, Tiled> && !allowed<op::sum<-3>, Tiled> && !allowed<op::argmax<2>, Tiled>);
static_assert(allowed<op::sum<>, Fixed<0>> && !allowed<op::max<>, Fixed<0>> && !allowed<op::argmax<0>, Fixed<0>>);
static_assert(allowed<op::top_k<0>, Fixed<3>, Global<3>> && !allowed<op::top_k<0>, Fixed<3>, Global<4>>);
static_assert(!allowed<op::top_k<0>, Fixed<3>, Local<2>>);

// Rows with ties across pieces, NaN early and late, infinities, and nothing but -inf.
Dense awkward_rows() {
  return {{7, 5}, {1,    2,    -1,   2,    2,     //
                   -3,   -2,   -1,   -1,   -4,    //
                   1,    nan,  9,    inf,  nan,   //
                   0,    1,    2,    3,    nan,   //
                   -inf, -inf, -inf, 1,    -inf,  //
                   -inf, -inf, -inf, -inf, -inf,  //
                   3,    -inf, inf,  0,    inf}};
}

TEST_CASE("reducing a split dimension gives the matching Partial, with no traffic") {
  on_planes([](Plane mesh) {
    Expect expect(mesh);
    for (const Dense& a : {sample({5, 37}, 1), sample({1, 1}, 2), sample({70, 3}, 3) - scalar(4), awkward_rows()}) {
      const auto x = place<Tiled>(mesh, a);
      const auto nested = place<Nested>(mesh, a);
      expect.exactly(typed<Vector<P, S0>>(sum<0>(x)), sum(a, 0));
      expect.exactly(typed<Vector<S0, P>>(sum<-1>(x)), sum(a, 1));
      expect.exactly(typed<Scalar<P, P>>(sum(x)), sum(flatten(a), 0));
      expect.exactly(typed<Vector<Shard<0, 1>, S0>>(sum<0>(nested)), sum(a, 0));
      expect(typed<Vector<P, P>>(mean<1>(nested)), mean(a, 1));
      expect(mean(x), mean(flatten(a), 0));
      expect.exactly(typed<Vector<S0, Highest>>(max<1>(x)), max(a, 1));
      expect.exactly(typed<Vector<Lowest, S0>>(min<0>(x)), min(a, 0));
      expect.exactly(typed<Scalar<Highest, Highest>>(max(max<0>(x))), max(flatten(a), 0));
      expect.exactly(min<1>(nested), min(a, 1));
    }
    const Dense a = sample({3, 5, 19}, 4);
    expect.exactly(typed<Matrix<P, P>>(sum<1>(place<Batch<S1, P>>(mesh, a))), sum(a, 1));
    expect.exactly(typed<Matrix<S1, Lowest>>(min<1>(place<Batch<S2, Lowest>>(mesh, a))), min(a, 1));
    expect.exactly(sum(place<Scalar<R, P>>(mesh, scalar(3))), scalar(3));
  });
}

TEST_CASE("a dimension of no elements has a sum, but no largest element") {
  on_planes([](Plane mesh) {
    Expect expect(mesh);
    const Dense a = sample({3, 0}, 1);
    const auto x = place<Tiled>(mesh, a);
    expect.exactly(sum<1>(x), {{3}, {0, 0, 0}});
    expect.exactly(mean(x), scalar(nan));
    expect.exactly(max<0>(x), {{0}, {}});
    expect.exactly(softmax<0>(place<Matrix<R, S1>>(mesh, a)), a);
    expect.refusal([&] { max<1>(x); }, {refusal<op::max<>, Fixed<0>>, "in max: dimension 1, extent 0"});
    expect.refusal([&] { argmax<1>(x); }, {"in argmax: dimension 1, extent 0"});
  });
}

TEST_CASE("a 16-bit sum over a split dimension overflows, and loses digits, only where one device would") {
  on_planes([](const Plane& mesh) {
    // The first half of a column adds up to 240,000, and the second half takes that away again.
    const auto halves = [](Index i, Index j) { return i == 8 ? float(j + 1) / 8 : (i < 4 ? 60000.0F : -60000.0F); };
    const auto x =
        tabulate<Shard<0>, Shard<0>>(mesh, Shape<9, 2>{}, [&](Index i, Index j) { return f16(halves(i, j)); });
    CHECK(to_vector(cast<float>(sum<0>(x) * 2.0F)) == std::vector{0.25F, 0.5F});
    CHECK(float(item(mean(x))) == float(f16(0.375F / 18)));
    const auto y = tabulate<Shard<0>, Shard<0>>(mesh, Shape<dyn>{4},
                                                [](Index i) { return bf16(i % 2 == 1 ? 1.0F : float(1 - i) * 512); });
    CHECK(float(item(sum(y))) == 2);
    const auto z = tabulate<Shard<0>, Shard<1>>(mesh, Shape<4, 2>{},
                                                [](Index, Index j) { return f16(j == 0 ? 30000.0F : -30000.0F); });
    CHECK(float(item(sum(linear(z, ones<f16, Replicate, Shard<1>>(mesh, Shape<1, 2>{}))))) == 0);
  });
}

TEST_CASE("the error of a long sum does not grow with its length") {
  on_mesh<Plane>({1, 2}, [](Plane mesh) {
    constexpr Index count = 3000000;
    const auto x = tabulate<R, S0>(mesh, Shape<dyn>{count}, [](Index) { return 0.1F; });
    Expect{mesh}(sum(x), scalar(double{0.1F} * count));
  });
}

TEST_CASE("softmax along a split dimension exchanges two numbers a row") {
  on_planes([](Plane mesh) {
    Expect expect(mesh);
    for (const Dense& a : {sample({5, 37}, 1), sample({1, 1}, 2), sample({2, 3}, 3) * scalar(400), awkward_rows()}) {
      const auto x = place<Tiled>(mesh, a);
      const auto piece = x.local().shape();
      expect(typed<Tiled>(softmax<1>(x)), softmax(a, 1), gathered(mesh.size(tp{}), piece.extent<0>() * 8));
      expect(typed<Tiled>(softmax<0>(x)), softmax(a, 0), gathered(mesh.size(dp{}), piece.extent<1>() * 8));
      expect(softmax<-1>(place<Nested>(mesh, a)), softmax(a, 1), gathered(mesh.size(), a.shape[0] * 8));
      expect(softmax<1>(place<Matrix<S0, S0>>(mesh, a)), softmax(a, 1));
    }
    const Dense a = sample({5, 3, 4}, 4);
    expect(softmax<0>(place<Batch<R, S0>>(mesh, a)), softmax(a, 0), gathered(mesh.size(tp{}), Index{12} * 8));
    expect(softmax<0>(place<Batch<R, S0, double>>(mesh, a)), softmax(a, 0), gathered(mesh.size(tp{}), Index{12} * 16));
    expect(softmax<1>(place<Batch<S0, S2, f16>>(mesh, a)), softmax(a, 1));
    expect(softmax<1>(place<LocalOf<float, 5, 3, dyn>>(mesh, a)), softmax(a, 1));
  });
}

TEST_CASE("argmax and top_k give global indices; NaN wins, and then the lowest index") {
  on_planes([](Plane mesh) {
    Expect expect(mesh);
    for (const Dense& a : {sample({5, 37}, 1), sample({1, 1}, 2), awkward_rows()}) {
      const auto x = place<Tiled>(mesh, a);
      const Index row_bytes = x.local().extent<0>() * candidate_bytes;
      const Index column_bytes = x.local().extent<1>() * candidate_bytes;
      expect(typed<Vector<S0, R, Index>>(argmax<1>(x)), argmax(a, 1), gathered(mesh.size(tp{}), row_bytes));
      expect(typed<Vector<R, S0, Index>>(argmax<0>(x)), argmax(a, 0), gathered(mesh.size(dp{}), column_bytes));
      expect(typed<Vector<R, R, Index>>(argmax<-1>(place<Nested>(mesh, a))), argmax(a, 1),
             gathered(mesh.size(), a.shape[0] * candidate_bytes));
      expect(argmax<1>(place<Matrix<S0, S0>>(mesh, a)), argmax(a, 1));

      for (const Index k : {Index{0}, Index{1}, (a.shape[1] + 1) / 2, a.shape[1]}) {
        const auto [values, indices] = top_k<1>(x, k);
        expect.exactly(typed<Matrix<S0, R>>(values), top_values(a, 1, k), gathered(mesh.size(tp{}), k * row_bytes));
        expect(typed<Matrix<S0, R, Index>>(indices), top_indices(a, 1, k));
      }
    }
    const Dense a = sample({5, 3, 4}, 4);
    const auto x = place<Batch<S2, S0>>(mesh, a);
    expect(typed<Tensor<Index, Shape<2, dyn, dyn>, Plane, S2, R>>(top_k<0>(x, Global<2>{}).indices),
           top_indices(a, 0, 2), gathered(mesh.size(tp{}), x.local().extent<2>() * 6 * candidate_bytes));
    expect(typed<LocalOf<Index, 5, 2, 4>>(top_k<1>(place<LocalOf<float, 5, 3, 4>>(mesh, a), Local<2>{}).indices),
           top_indices(a, 1, 2));
    expect.refusal([&] { top_k<0>(x, 6); }, {"does not lie within", "in top_k: dimension 0, extent 5, given 6"});
    expect.refusal([&] { top_k<0>(x, -1); }, {"does not lie within"});
  });
}

}  // namespace
