// Planned products on every device and transport: batches, biases, budgets, chunks, and the typed forms.
#include <cstdint>
#include <vector>

#include "support/planned.hpp"

namespace {

using namespace typeshard;
using namespace support;
using reference::sample;

// Random placements, on meshes that split evenly, unevenly and by shares, with and without chunks and budgets.
template <class T, class Product>
void check_sample(const ProductCase& given, Index trials) {
  for (const Sizes& sizes : {Sizes{1, 3}, {2, 2}}) {
    on_mesh_and_view<Plane>(sizes, [&](const Plane& mesh) {
      for (Index trial = 0; trial < trials; ++trial) {
        Index draws = 0;
        const auto any = [&](const Dense& x) {
          const std::vector<oracle::Spots> all = oracle::all_layouts(static_cast<int>(x.dims()), 2, '+');
          return item(all, reference::scrambled(trial + 100 * sizes[0], draws++, std::ssize(all)));
        };
        std::vector<oracle::Spots> inputs;
        for (const Dense& input : given.inputs) inputs.push_back(any(input));
        const oracle::Spots result = any(given.result);
        const Index budget = trial % 3 != 0 ? MemoryBudget().bytes : Index{sizeof(T)} * (trial % 2 == 0 ? 150 : 90);
        CHECK(try_product<T, Product>(device_mesh_of(mesh), given, inputs, result, any(given.dy), budget).problem ==
              "");
      }
    });
  }
}

TEST_CASE("matmul_to takes batches that broadcast, and vectors") {
  const std::vector<Indices> shapes[] = {{{7, 5}, {5, 6}},    {{3, 4, 5}, {3, 5, 2}}, {{2, 1, 3, 4}, {3, 4, 2}},
                                         {{5, 3}, {4, 3, 2}}, {{4}, {2, 4, 5}},       {{3, 2, 5}, {5}},
                                         {{6}, {6}},          {{0, 2, 3}, {1, 3, 2}}};
  for (const std::vector<Indices>& operands : shapes) check_sample<float, op::matmul>({false, operands}, 6);
}

TEST_CASE("linear_to takes several dimensions of rows and of outputs, and a bias") {
  const std::vector<Indices> shapes[] = {
      {{9, 5}, {6, 5}, {6}}, {{2, 5, 4}, {2, 3, 4}, {2, 3}}, {{3}, {7, 3}}, {{4, 0}, {5, 0}, {5}}};
  for (const std::vector<Indices>& operands : shapes) check_sample<float, op::linear<>>({true, operands}, 12);
  check_sample<bf16, op::linear<>>({true, {{7, 3}, {4, 3}, {4}}}, 12);
}

TEST_CASE("one line moves the activations of a few tokens, and the weight for many") {
  on_mesh<Line>({3}, [](const Line& mesh) {
    using Rows = Tensor<float, Shape<dyn, dyn>, Line, S0>;
    Expect expect(mesh);
    const Dense weight = sample({12, 6}, 2);
    const auto w = place<Rows>(mesh, weight);
    for (const Index tokens : {3, 30, 3}) {
      const Dense x = sample({tokens, 6}, 1);
      const Traffic traffic = tokens == 3 ? Traffic{2, (2 * 6 + 8) * Index{4}} : Traffic{1, Index{8} * 6 * 4};
      expect.exactly(typed<Rows>(linear_to<S0>(place<Rows>(mesh, x), w)), linear(x, weight), traffic);
    }
  });
}

TEST_CASE("a sequence-parallel pair of planned products gathers each gradient once") {
  on_mesh<Line>({2}, [](const Line& mesh) {
    const auto h = place<Tensor<float, Shape<dyn, dyn>, Line, S1>>(mesh, sample({4, 40}, 1)).requires_grad();
    const auto w = place<Tensor<float, Shape<dyn, dyn>, Line, S1>>(mesh, sample({6, 40}, 2)).requires_grad();
    const auto dy = place<Tensor<float, Shape<dyn, dyn>, Line, S0>>(mesh, sample({4, 6}, 3));
    Expect expect(mesh);
    backward(linear_to<S0>(h, w), dy);
    expect.spent({2, Index{2} * 2 * 6 * 4});
  });
}

TEST_CASE("planned products take named axes, maxima and integers, and refuse sizes and budgets by name") {
  on_mesh<Plane>({2, 2}, [](const Plane& mesh) {
    Expect expect(mesh);
    const Dense a = reference::integers({5, 3}, 1, -9, 9);
    const Dense b = reference::integers({3, 4}, 2, -9, 9);
    const auto left = place<Matrix<Partial<Max>, S1, std::int32_t>>(mesh, a);
    const auto right = place<Matrix<S1, P, std::int32_t>>(mesh, b);
    const auto c = typed<Matrix<R, S1, std::int32_t>>(matmul_to<On<tp, S1>>(left, right));
    CHECK(values_of(c) == matmul(a, b).values);
    expect.refusal([&] { matmul_to<R, R>(left, left); }, {"matmul_to", "extent"});
    expect.refusal([&] { matmul_to<R, R>(left, right, std::size_t{8}); }, {"memory budget", "given 8;", "is enough"});
    expect.refusal([&] { matmul_to<R, R>(left, right, {-1}); }, {"memory budget", "-1"});
  });
  static_assert(!allowed<op::matmul_to<S2, R>, Matrix<R, R>, Matrix<R, R>>);
  static_assert(!allowed<op::linear_to<R, R>, Matrix<R, R>, Matrix<R, R, double>>);
}

}  // namespace
