// Tests the operations that rearrange elements, and that their results are values of their own.
#include "support/expect.hpp"

namespace {

using namespace typeshard;
using namespace support;
namespace ref = reference;
using ref::sample;

using Tiled = Matrix<S0, S1>;
using Whole = Matrix<R, R>;
using Highest = Partial<Max>;

struct six : Axis<"six", 6> {};
template <class Placed, Index... E>
using OnSix = Tensor<float, Shape<E...>, Mesh<Device, six>, Placed>;

static_assert(!allowed<op::reshape<>, OnSix<S1, 12, 8>, Shape<16, 6>>);
static_assert(!allowed<op::reshape<S0>, OnSix<S1, 12, 8>, Shape<16, 6>>);
static_assert(!allowed<op::reshape<S1>, OnSix<S1, 12, 8>, Shape<16, 6>>);
static_assert(allowed<op::reshape<>, OnSix<S0, 12, 8>, Shape<6, 16>> &&
              !allowed<op::reshape<>, OnSix<S0, 12, 8>, Shape<16, 6>>);
static_assert(!allowed<op::reshape<>, OnSix<S0, 7, 8>, Shape<56>> &&
              !allowed<op::reshape<>, OnSix<R, 7, 8>, Shape<57>>);
static_assert(!allowed<op::reshape<R>, OnSix<P, 12>, Shape<12>> && !allowed<op::reshape<R>, OnSix<S0, 12>, Shape<12>>);
static_assert(!allowed<op::reshape<>, Matrix<R, S1>, Shape<dyn, dyn, 4>> &&
              !allowed<op::reshape<>, Whole, LocalShape<dyn>>);
static_assert(!allowed<op::transpose<0, 2>, Tiled> && !allowed<op::slice<1>, Tiled, int, int>);
static_assert(!allowed<op::slice<0>, OnSix<R, 4>, Global<2>, Global<3>> &&
              !allowed<op::slice<0>, Whole, int, Local<2>>);
static_assert(!allowed<op::split<0>, Tiled, int> && !allowed<op::split<0>, OnSix<R, 4>, Global<5>>);
static_assert(!allowed<op::concat<0>, Whole, Matrix<R, S0>> && !allowed<op::concat<0>, Whole, Vector<R, R>>);
static_assert(!allowed<op::concat<0>, Matrix<P, R>, Matrix<R, Highest>> &&
              !allowed<op::concat<0>, Matrix<R, P>, Matrix<R, S1>>);
static_assert(!allowed<op::concat<0>, OnSix<R, 4, 3>, OnSix<R, 4, 1>> &&
              !allowed<op::concat<0>, Whole, Matrix<R, R, bf16>>);

TEST_CASE("transpose takes placements along with their dimensions") {
  on_planes([](Plane mesh) {
    Expect expect(mesh);
    for (const Sizes& shape : {Sizes{5, 3, 37}, {1, 4, 1}, {2, 0, 3}}) {
      const Dense a = sample(shape, 1);
      expect.exactly(typed<Batch<S2, S1>>(transpose<0, 2>(place<Batch<S0, S1>>(mesh, a))), transpose(a, 0, 2));
      expect.exactly(
          typed<Batch<Shard<2, 1>, S2, bf16>>(transpose<-1, 1>(place<Batch<Shard<1, 1>, S1, bf16>>(mesh, a))),
          transpose(a, 1, 2));
      expect.exactly(typed<Batch<Highest, S1>>(transpose<0, 1>(place<Batch<Highest, S0>>(mesh, a))),
                     transpose(a, 0, 1));
      expect.exactly(transpose<1, 1>(place<Batch<S0, S1, double>>(mesh, a)), a);
    }
    const Dense a = sample({2, 3, 2, 5, 2, 3}, 2);
    const auto x = place<Tensor<float, Shape<2, 3, 2, dyn, 2, 3>, Plane, Shard<5>, Shard<3>>>(mesh, a);
    expect.exactly(typed<Tensor<float, Shape<2, dyn, 2, 3, 2, 3>, Plane, Shard<5>, S1>>(transpose<1, 3>(x)),
                   transpose(a, 1, 3));
  });
}

TEST_CASE("reshape keeps every rank's piece") {
  on_planes([](Plane mesh) {
    Expect expect(mesh);
    const Dense a = sample({5, 24}, 1);
    const auto x = place<Tensor<float, Shape<dyn, 24>, Plane, S0, S1>>(mesh, a);
    const auto heads = reshape(x, Shape<dyn, 12, 2>{5});
    expect.exactly(typed<Tensor<float, Shape<dyn, 12, 2>, Plane, S0, S1>>(heads), reshape(a, {5, 12, 2}));
    expect.exactly(typed<std::remove_const_t<decltype(x)>>(reshape(heads, Shape<dyn, 24>{5})), a);
    expect.exactly(typed<Tensor<float, Shape<1, dyn, 1, 24>, Plane, S1, Shard<3>>>(reshape(x, Shape<1, dyn, 1, 24>{5})),
                   reshape(a, {1, 5, 1, 24}));
    expect.exactly(typed<Batch<S0, S1>>(reshape<S0, S1>(place<Tiled>(mesh, a), Shape<dyn, dyn, dyn>{5, 12, 2})),
                   reshape(a, {5, 12, 2}));
    expect.exactly(typed<Vector<P, R>>(reshape(place<Matrix<P, R>>(mesh, a), Shape<dyn>{120})), flatten(a));
    expect.exactly(reshape(place<Matrix<P, P>>(mesh, {{1, 1}, {7}}), Shape<>{}), ref::scalar(7));
    expect.exactly(
        typed<LocalOf<float, dyn, 8>>(reshape(place<LocalOf<float, 5, 24>>(mesh, a), LocalShape<dyn, 8>{15})),
        reshape(a, {15, 8}));
    expect.refusal([&] { reshape(x, Shape<dyn, 24>{4}); },
                   {"number of elements", "in reshape: given 96, expected 120"});

    // Five rows split evenly only on one rank.
    const auto rows = place<Matrix<R, S0>>(mesh, a);
    if (mesh.size(tp{}) == 1) {
      expect.exactly(reshape(rows, Shape<dyn>{120}), flatten(a));
    } else {
      constexpr const char* words = refusal<op::reshape<>, OnSix<S0, 7, 8>, Shape<56>>;
      expect.refusal([&] { reshape(rows, Shape<dyn>{120}); }, {words, "axis tp, placement Shard<0>"});
    }
  });
}

TEST_CASE("stated placements let a reshape merge two split dimensions, or part them") {
  on_mesh<Plane>({2, 2}, [](Plane mesh) {
    Expect expect(mesh);
    const Dense a = sample({2, 5}, 1);
    const auto merged = reshape<S0, S0>(place<Tiled>(mesh, a), Shape<dyn>{10});
    expect.exactly(merged, flatten(a));
    expect.exactly(reshape<S0, S1>(merged, Shape<dyn, dyn>{2, 5}), a);
    expect.refusal([&] { reshape<S1, S0>(merged, Shape<dyn, dyn>{2, 5}); }, {"would move data"});
  });
}

TEST_CASE("slice, split and concat work along a dimension that is whole") {
  on_planes([](Plane mesh) {
    Expect expect(mesh);
    using Sides = Batch<S0, S2>;
    const Dense a = sample({5, 6, 3}, 1);
    const Dense b = sample({5, 2, 3}, 2);
    const auto x = place<Sides>(mesh, a);
    for (const Sizes& range : {Sizes{1, 3}, {0, 6}, {6, 0}, {5, 1}}) {
      expect.exactly(typed<Sides>(slice<1>(x, range[0], range[1])), slice(a, 1, range[0], range[1]));
      const auto [head, rest] = split<-2>(x, range[0]);
      expect.exactly(head, slice(a, 1, 0, range[0]));
      expect.exactly(typed<Sides>(concat<1>(rest, head)),
                     concat(slice(a, 1, range[0], 6 - range[0]), slice(a, 1, 0, range[0]), 1));
    }
    const auto fixed = place<Tensor<float, Shape<5, 6, 3>, Plane, S0, P>>(mesh, a);
    const auto [head, rest] = split<1>(fixed, Global<4>{});
    expect.exactly(typed<Tensor<float, Shape<5, 2, 3>, Plane, S0, P>>(rest), slice(a, 1, 4, 2));
    expect.exactly(typed<Tensor<float, Shape<5, 10, 3>, Plane, S0, P>>(concat<1>(head, rest, head)),
                   concat(a, slice(a, 1, 0, 4), 1));
    expect.exactly(typed<LocalOf<float, 5, 6, 2>>(split<2>(place<LocalOf<float, 5, 6, 3>>(mesh, a), Local<1>{}).second),
                   slice(a, 2, 1, 2));

    const auto whole = place<Batch<R, R>>(mesh, b);
    expect.exactly(typed<Sides>(concat<1>(whole, x, whole, x)), concat(concat(b, a, 1), concat(b, a, 1), 1));
    expect.exactly(typed<Batch<R, P>>(concat<1>(whole, place<Batch<R, P>>(mesh, a))), concat(b, a, 1));
    expect.exactly(
        typed<Batch<Highest, Highest>>(concat<1>(place<Batch<Highest, R>>(mesh, b), place<Batch<R, Highest>>(mesh, a))),
        concat(b, a, 1));
    const Dense both = concat(b, a, 1);
    expect.exactly(typed<Sides>(concat<1>(whole, whole, whole, x, whole, x)),
                   concat(concat(b, b, 1), concat(both, both, 1), 1));
    std::vector<Sides> parts;
    CHECK(mentions(error_of([&] { concat<1>(parts); }), "at least one tensor"));
    for (Dense joined = slice(a, 1, 0, 0); parts.size() < 18;) {
      const Dense part = sample({5, static_cast<Index>(parts.size() % 3), 3}, static_cast<int>(parts.size()));
      parts.push_back(place<Sides>(mesh, part));
      joined = concat(joined, part, 1);
      expect.exactly(typed<Sides>(concat<1>(parts)), joined);
    }

    expect.refusal([&] { slice<1>(x, 4, 3); }, {"in slice: dimension 1, extent 6, start 4, given 3"});
    expect.refusal([&] { slice<1>(x, -1, 1); }, {"does not lie within"});
    expect.refusal([&] { slice<1>(x, 0, -1); }, {"does not lie within"});
    expect.refusal([&] { slice<1>(x, INT64_MAX, INT64_MAX); }, {"does not lie within"});
    expect.refusal([&] { split<1>(x, 7); }, {"in split: dimension 1, extent 6, start 0, given 7"});
    expect.refusal([&] { concat<0>(whole, place<Batch<R, R>>(mesh, a)); }, {"in concat", "extent 6, other extent 2"});
  });
}

TEST_CASE("each of many joined parts gets its own stretch of the gradient") {
  on_planes([](Plane mesh) {
    Expect expect(mesh);
    using Rows = Matrix<S0, S0>;
    std::vector<Rows> parts;
    while (parts.size() < 7) parts.push_back(place<Rows>(mesh, sample({5, 2}, 1)).requires_grad());
    const Dense upstream = sample({5, 14}, 2);
    backward(concat<1>(parts), place<Rows>(mesh, upstream));
    Index start = 0;
    for (const Rows& part : parts) expect.exactly(part.grad(), slice(upstream, 1, std::exchange(start, start + 2), 2));
  });
}

TEST_CASE("a result that has its operand's bytes is still a value of its own") {
  on_planes([](Plane mesh) {
    Expect expect(mesh);
    const Dense a = sample({1, 6}, 1);
    const Dense b = sample({1, 6}, 2);
    const auto other = place<Whole>(mesh, b);
    using Operation = Whole (*)(const Whole&);
    const Operation operations[] = {
        [](const Whole& x) { return reshape(x, x.shape()); },
        [](const Whole& x) { return transpose<0, 1>(transpose<0, 1>(x)); },
        [](const Whole& x) { return slice<0>(x, 0, 1); },
        [](const Whole& x) { return cast<float>(x); },
        [](const Whole& x) { return x + 0; },
        [](const Whole& x) { return dropout(x, 0, Key{1}); },
    };
    for (const Operation operation : operations) {
      const auto x = place<Whole>(mesh, a);
      const Whole written = operation(x);
      const Whole kept = operation(x);
      redistribute_into(written, other);
      expect.exactly(x, a);
      redistribute_into(x, other);
      expect.exactly(kept, a);
      expect.exactly(written, b);
    }
  });
}

}  // namespace
