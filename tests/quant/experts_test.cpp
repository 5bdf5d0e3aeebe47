// Tests shared and routed experts whose weights are QuantizedTensors, against one device and the decoded weights.
#include "moe/reference.hpp"
#include "quant/gguf_reference.hpp"
#include "support/reproducible.hpp"
#include "train/saving.hpp"
#include "typeshard/expert_files.hpp"
#include "typeshard/quantized_experts.hpp"

namespace {

using namespace typeshard;
using namespace support;
namespace ref = reference;

using Tokens = Matrix<S0, R>;
template <class T, class Pairs = Halves>
using Routed = RoutedExperts<T, dyn, dyn, dyn, Plane, dp, tp, Pairs>;
template <class T, class Pairs = Halves, class Path = Fused>
using Shared = SharedExpert<T, dyn, dyn, Plane, tp, Pairs, Path>;
using Router = TopKRouter<float, dyn, dyn, Plane>;

static_assert(std::same_as<Routed<Quantized>::down_type, QuantizedTensor<Shape<dyn, dyn, dyn>, Plane, S0, S2>>);
static_assert(!allowed<op::routed_experts, Matrix<R, R, double>, Matrix<R, R, Index>, Matrix<R, R, double>,
                       Routed<Quantized>::gate_up_type, Routed<Quantized>::down_type>);

// The same layer as `Plain`, in a format.
template <class Layer, class Plain>
Layer quantized_layer(const Plane& mesh, const Dense& gate_up, const Dense& down, QuantType type) {
  constexpr int inputs = Layer::pairs_type::block > 0 ? 2 : 1;
  return Layer(quantize(place<typename Plain::gate_up_type>(mesh, gate_up), type),
               quantize<inputs>(place<typename Plain::down_type>(mesh, down), type));
}

// `features` pairs, or blocks of two. QuantType::f32 rounds nothing. Returns the results and the gradients.
template <class Pairs>
std::vector<Values> check_experts(const Plane& mesh, Index features, QuantType type, double tolerance) {
  const auto shape = [&](const Indices& halves, const Indices& blocks) { return Pairs::block > 0 ? blocks : halves; };
  const auto routed = quantized_layer<Routed<Quantized, Pairs>, Routed<float, Pairs>>(
      mesh, smooth(shape({3, 2, features, 5}, {3, features, 2, 2, 5}), 1),
      smooth(shape({3, 5, features}, {3, 5, features, 2}), 2), type);
  const auto decoded = [&](const auto& q) { return Dense{shape_of(array_of(q)->layout), values_of(dequantize(q))}; };
  const Dense stored = decoded(routed.gate_up), down = decoded(routed.down);
  const Dense gate_up = Pairs::block > 0 ? moe::halves_of(stored) : stored;
  const Dense flat = ref::reshape(down, {3, 5, gate_up.shape[2]});
  const auto first = [](const Dense& w) {
    return ref::reshape(ref::slice(w, 0, 0, 1), ref::part_of(w.shape, 1, w.dims()));
  };
  const auto shared =
      quantized_layer<Shared<Quantized, Pairs>, Shared<float, Pairs>>(mesh, first(stored), first(down), type);
  const MixtureOfExperts layer(Router(), routed, shared);

  const Dense ids{{5, 2}, {0, 2, 2, 1, 2, 0, 0, 2, 1, 2}};
  const Denses inputs{smooth({5, 5}, 3), smooth({5, 2}, 4)};
  const Function expected = [&](const Denses& in) {
    return moe::routed(in[0], ids, in[1], gate_up, flat) + moe::shared(in[0], gate_up, flat);
  };
  const auto [x, weights] = tracked<Tokens, Tokens>(mesh, inputs, std::make_index_sequence<2>{});
  const Tokens y =
      layer(x, Routing<Matrix<S0, R, Index>, Tokens, Tokens>{place<Matrix<S0, R, Index>>(mesh, ids), weights, {}});
  const Dense dy = weighted_backward(y);
  std::vector<Values> all{values_of(y), values_of(x.grad()), values_of(weights.grad())};
  expect_close(all[0], expected(inputs).values, tolerance);
  for (std::size_t k = 0; k < 2; ++k) expect_close(all[k + 1], differences(expected, inputs, k, dy).values, tolerance);
  const Shared<Quantized, Pairs, Unfused> unfused(shared.gate_up, shared.down);
  expect_close(values_of(unfused(x)), moe::shared(inputs[0], gate_up, flat).values, tolerance);
  return all;
}

TEST_CASE("quantised experts and their gradients are those of the decoded weights, on uneven and empty pieces") {
  on_planes_and_views([](const Plane& mesh) {
    check_experts<Halves>(mesh, 2, QuantType::f32, 1e-5);
    check_experts<Halves>(mesh, 45, QuantType::q8_0, 0.03);
    check_experts<Interleaved<2>>(mesh, 1, QuantType::f32, 1e-5);
    check_experts<Interleaved<2>>(mesh, 19, QuantType::f32, 1e-5);
  });
}

#ifndef TYPESHARD_TEST_CUDA
TEST_CASE("in reproducible mode quantised experts give one rank's bits on any mesh") {
  on_mesh<Plane>({2, 3}, [](const Plane& mesh) {
    make_reproducible(mesh);
    const Plane alone = with_split<dp>(with_split<tp>(mesh, Shares{0, 1, 0}), Shares{1, 0});
    const auto run = [](const Plane& view) {
      return std::array{check_experts<Halves>(view, 45, QuantType::q8_0, 0.03),
                        check_experts<Halves>(view, 2, QuantType::f32, 1e-5),
                        check_experts<Interleaved<2>>(view, 1, QuantType::f32, 1e-5),
                        check_experts<Interleaved<2>>(view, 19, QuantType::f32, 1e-5)};
    };
    CHECK(run(mesh) == run(alone));
  });
}
#endif

TEST_CASE("quantised experts load from stacks and from single matrices, each in its own format") {
  namespace gg = gguf_reference;
  std::vector<gg::Weight> stored{gg::random_weight("gate", gg::types[1], {3, 64, 32}),
                                 gg::random_weight("down", gg::types[4], {3, 32, 64})};
  Dense gate_up{{3, 2, 64, 32}, {}};
  for (std::size_t e = 0; e < 3; ++e) {
    stored.push_back(gg::random_weight("up." + std::to_string(e), gg::types[2 + e], {64, 32}));
    std::copy_n(&stored[0].values[e * 2048], 2048, std::back_inserter(gate_up.values));
    std::ranges::copy(stored.back().values, std::back_inserter(gate_up.values));
  }
  stock::in_folder({2, 3}, [&](const Plane& mesh, const std::filesystem::path& folder) {
    stock::on_first(mesh, [&] { gg::write_gguf(folder / "w.gguf", stored); });
    const Gguf file(folder / "w.gguf");
    const Shape<dyn, dyn, dyn> sizes{3, 32, 64};
    using Blocks = Routed<Quantized, Interleaved<2>>;
    const auto halves = load_experts<Routed<Quantized>>(mesh, sizes, file, {"gate", "up.{}", "down"});
    const auto blocks = load_experts<Blocks>(mesh, sizes, file, {"gate", "up.{}", "down"});
    CHECK(values_of(dequantize(halves.gate_up)) == gate_up.values);
    CHECK(moe::halves_of({{3, 32, 2, 2, 32}, values_of(dequantize(blocks.gate_up))}).values == gate_up.values);
    CHECK(std::ranges::equal(values_of(dequantize(blocks.down)), stored[1].values));

    // As in decoding: no token moves.
    const Dense x = smooth({2, 32}, 1), ids{{2, 2}, {2, 0, 1, 2}}, weights = smooth({2, 2}, 2);
    const auto tokens = place<Matrix<R, R>>(mesh, x), gates = place<Matrix<R, R>>(mesh, weights);
    const auto chosen = place<Matrix<R, R, Index>>(mesh, ids);
    const Dense down{{3, 32, 64}, {stored[1].values.begin(), stored[1].values.end()}};
    expect_close(values_of(halves(tokens, chosen, gates)), moe::routed(x, ids, weights, gate_up, down).values, 0.03);
    Expect expect(mesh);
    expect.refusal([&] { Routed<Quantized>(mesh, sizes)(tokens, chosen, gates); }, {"nothing has been loaded"});
    expect.refusal([&] { load_experts<Blocks>(mesh, sizes, file, {.gate = "gate", .down = "down"}); }, {"own layout"});
  });
}

}  // namespace
