// The typed forms of indexing, rearranging and einsum. op_db_test.py compares them with PyTorch.
#include <cstdint>
#include <vector>

#include "support/gradients.hpp"

namespace {

using namespace typeshard;
using namespace support;
namespace ref = reference;

using Tiled = Matrix<S0, S1>;
using Ids = Vector<R, R, Index>;

static_assert(!allowed<op::index_select<0>, Tiled, Vector<R, R>> && !allowed<op::gather<0>, Tiled, Ids>);
static_assert(!allowed<op::index_select<0>, Tiled, Vector<P, R, Index>> &&
              !allowed<op::slice_scatter<1>, Tiled, Tiled>);
static_assert(!allowed<op::permute<0, 0>, Tiled> && !allowed<op::permute<0>, Tiled> && !allowed<op::flip<2>, Tiled>);

const Dense six{{2, 3}, {1, 2, 3, 4, 5, 6}};

TEST_CASE("indexing a split dimension gives a Partial sum, with no communication") {
  on_planes([](Plane mesh) {
    Expect expect(mesh);
    const auto x = place<Tiled>(mesh, six).requires_grad();
    const auto ids = place<Ids>(mesh, {{4}, {2, 0, 2, 2}});
    const auto picked = typed<Matrix<S0, P>>(index_select<1>(x, ids));
    expect.exactly(picked, {{2, 4}, {3, 1, 3, 3, 6, 4, 6, 6}});
    const auto index = place<Matrix<S0, R, Index>>(mesh, {{2, 2}, {1, 1, 2, 0}});
    expect.exactly(typed<Matrix<S0, P>>(gather<1>(x, index)), {{2, 2}, {2, 2, 6, 4}});
    const auto source = place<Matrix<S0, R>>(mesh, {{2, 2}, {10, 20, 30, 40}});
    expect.exactly(typed<Tiled>(scatter_add<1>(x, index, source)), {{2, 3}, {1, 32, 3, 44, 5, 36}});
    expect.exactly(index_add<1>(x, slice<0>(ids, 0, 2), source), {{2, 3}, {21, 2, 13, 44, 5, 36}});
    expect.exactly(typed<Tiled>(slice_scatter<1>(x, source, 1)), {{2, 3}, {1, 10, 20, 4, 30, 40}});
    expect.refusal([&] { slice_scatter<1>(x, source, 2); }, {"in slice_scatter"});
    backward(sum(picked));
    CHECK(values_of(x.grad()) == Values{1, 0, 3, 1, 0, 3});
  });
}

TEST_CASE("an index out of range throws") {
  on_mesh<Plane>({1, 1}, [](Plane mesh) {
    const auto select = [&] { to_vector(index_select<1>(place<Tiled>(mesh, six), place<Ids>(mesh, {{1}, {3}}))); };
    CHECK(mentions(error_of(select), "index_select"));
  });
}

TEST_CASE("permute, expand and stack carry their splits") {
  on_planes([](Plane mesh) {
    Expect expect(mesh);
    const Dense a = ref::sample({2, 3, 5}, 1);
    const auto permuted = typed<Batch<S1, S0>>(permute<2, 0, 1>(place<Batch<S0, S2>>(mesh, a)));
    expect.exactly(permuted, transpose(transpose(a, 1, 2), 0, 1));
    const auto x = place<Tiled>(mesh, six);
    const Dense twice = concat(reshape(six, {1, 2, 3}), reshape(six, {1, 2, 3}), 0);
    expect.exactly(typed<Batch<S1, S2>>(expand(x, Shape<dyn, dyn, dyn>{2, 2, 3})), twice);
    expect.exactly(typed<Tensor<float, Shape<2, dyn, dyn>, Plane, S1, S2>>(stack<0>(x, x)), twice);
    expect.exactly(stack<0>(std::vector{x, x}), twice);
  });
}

TEST_CASE("pad, flip and repeat_interleave move only what changes rank") {
  on_planes([](Plane mesh) {
    Expect expect(mesh);
    const auto x = place<Tiled>(mesh, six);
    const Traffic one{mesh.size(tp{}) > 1 ? 1 : 0, any_bytes};
    expect.exactly(typed<Tiled>(pad<1>(x, 2, -1, 9)), {{2, 4}, {9, 9, 1, 2, 9, 9, 4, 5}}, one);
    expect.exactly(pad<1>(x, 2, 1, PadMode::reflect), {{2, 6}, {3, 2, 1, 2, 3, 2, 6, 5, 4, 5, 6, 5}}, one);
    expect.exactly(repeat_interleave<1>(x, 2), {{2, 6}, {1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6}}, one);
    expect.exactly(flip<0, 1>(place<Matrix<R, S1, std::int8_t>>(mesh, six)), {{2, 3}, {6, 5, 4, 3, 2, 1}}, one);
    expect.refusal([&] { pad<1>(x, 3, 0, PadMode::reflect); }, {"reflection"});
    expect.refusal([&] { repeat_interleave<1>(x, -1); }, {"repeats"});
    if (mesh.size(tp{}) == 2) {
      const auto line = place<Vector<R, S0>>(mesh, ref::sample({100}, 1));
      flip<0>(line);
      expect.spent({1, Index{50} * 4});
      repeat_interleave<0>(line, 3);
      expect.spent({1, 0});
    }
  });
}

TEST_CASE("einsum takes its placements from its equation") {
  on_planes([](Plane mesh) {
    Expect expect(mesh);
    const Dense a = ref::sample({3, 2, 5}, 1), b = ref::sample({5, 5}, 2);
    const auto x = place<Batch<S0, S2>>(mesh, a);
    const auto w = place<Matrix<R, S0>>(mesh, b);
    expect(typed<Batch<S0, P>>(einsum<"...k,kn->...n">(x, w)), matmul(a, b));
    expect(typed<Matrix<R, S1>>(einsum<"ji">(w)), transpose(b, 0, 1));
    expect(einsum<"bik,kn,nm->bim">(x, w, place<Matrix<R, R>>(mesh, b)), matmul(matmul(a, b), b));
  });
}

}  // namespace
