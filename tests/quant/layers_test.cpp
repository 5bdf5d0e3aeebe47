// Tests grouped layers and experts in MXFP8, forward and backward, against one device.
#include "reference.hpp"
#include "typeshard/mxfp8_experts.hpp"

namespace {

using namespace typeshard;
using namespace support;
namespace ref = reference;
namespace mxr = mx_reference;

constexpr double tolerance = 5e-6;
constexpr BlockScaling up = BlockScaling::round_up;

template <class Precision>
using Grouped = GroupedLinear<float, dyn, dyn, Device, Halves, Precision>;
template <class Precision, class Pairs = Halves, class Path = Fused>
using Shared = SharedExpert<float, dyn, dyn, Plane, tp, Pairs, Path, Precision>;
template <class Precision>
using Routed = RoutedExperts<float, dyn, dyn, dyn, Plane, dp, tp, Halves, Precision>;

static_assert(
    std::same_as<decltype(Routed<Mxfp8Weights<>>::down), Mxfp8Tensor<Shape<dyn, dyn, dyn, 32>, Plane, S0, S2>>);

Dense matrix_of(const Dense& stack, Index group, Index in) {
  const Dense part = ref::slice(stack, 0, group, 1);
  return ref::reshape(part, {ref::count_of(part.shape) / in, in});
}

void append(Values& to, const Dense& more) { to.insert(to.end(), more.values.begin(), more.values.end()); }

template <BlockScaling Rule, class Precision, class Path>
void check_grouped(const Plane& mesh) {
  constexpr bool is_stored = std::same_as<Precision, Mxfp8Weights<Rule>>;
  const Indices counts{37, 0, 1, 6};
  const Denses in{mxr::uneven({44, 32}, 1), mxr::uneven({4, 192, 32}, 2), mxr::uneven({4, 5, 96}, 3),
                  mxr::uneven({44, 1}, 4), mxr::uneven({44, 5}, 5)};
  Values expected[5];
  for (Index group = 0, first = 0; group < 4; first += ref::item(counts, group++)) {
    const auto rows = [&](const Dense& all) { return ref::slice(all, 0, first, ref::item(counts, group)); };
    const mxr::Mlp one({matrix_of(in[1], group, 32), Rule, is_stored}, {matrix_of(in[2], group, 96), Rule, is_stored},
                       rows(in[0]), rows(in[3]), rows(in[4]));
    Values* next = expected;
    for (const Dense* part : {&one.y, &one.dx, &one.d_scale, &one.d_fc1, &one.d_fc2}) append(*next++, *part);
  }

  const auto x = place<LocalOf<float, dyn, dyn>>(mesh, in[0]).requires_grad();
  const auto fc1 = place<LocalOf<float, dyn, dyn, dyn>>(mesh, in[1]).requires_grad();
  const auto fc2 = place<LocalOf<float, dyn, dyn, dyn>>(mesh, in[2]).requires_grad();
  const auto scale = place<LocalOf<float, dyn>>(mesh, ref::flatten(in[3])).requires_grad();
  const GroupedMlp mlp{Grouped<Precision>(fc1), Grouped<Precision>(GroupedLinear(fc2)), Path{}};
  {
    const NoGrad inference(mesh);
    expect_close(values_of(mlp(x, counts, scale)), expected[0], tolerance);
  }
  const auto y = mlp(x, counts, scale);
  expect_close(values_of(y), expected[0], tolerance);
  backward(y, place<LocalOf<float, dyn, dyn>>(mesh, in[4]));
  expect_close(values_of(x.grad()), expected[1], tolerance);
  expect_close(values_of(scale.grad()), expected[2], tolerance);
  if (is_stored) return;
  expect_close(values_of(fc1.grad()), expected[3], tolerance);
  expect_close(values_of(fc2.grad()), expected[4], tolerance);
}

TEST_CASE("a grouped MLP in MXFP8 matches the reference on ragged groups, fused or not, with stored weights or not") {
  on_mesh<Plane>({1, 1}, [](Plane mesh) {
    check_grouped<up, Mxfp8<>, Fused>(mesh);
    check_grouped<BlockScaling::floor, Mxfp8<BlockScaling::floor>, Unfused>(mesh);
    check_grouped<up, Mxfp8Weights<>, Fused>(mesh);
    check_grouped<up, Mxfp8Weights<>, Unfused>(mesh);
  });
}

template <class Layer>
Layer layer_of(const Plane& mesh, const Dense& gate_up, const Dense& down) {
  return Layer(place<typename Layer::gate_up_type>(mesh, gate_up).requires_grad(),
               place<typename Layer::down_type>(mesh, down).requires_grad());
}

TEST_CASE("a shared expert in MXFP8 gives one device's values at any TP size that leaves its blocks whole") {
  const Dense input = mxr::uneven({5, 32}, 1);
  const Dense gate_up = mxr::uneven({2, 96, 32}, 2);
  const Dense down = mxr::uneven({32, 96}, 3);
  const Dense dy = mxr::uneven({5, 32}, 4);
  const mxr::Mlp expected({ref::reshape(gate_up, {192, 32}), up}, {down, up}, input, ref::scalar(1), dy);
  const auto interleaved = [](const Dense& halves) {
    return ref::transpose(ref::reshape(halves, {2, 3, 32, 32}), 0, 1);
  };
  for (const Index size : {1, 2, 3, 4}) {
    on_mesh<Plane>({1, size}, [&](Plane mesh) {
      const auto check = [&](const auto& layer, const Dense& d_gate_up) {
        const auto x = place<Matrix<R, S0>>(mesh, input).requires_grad();
        const auto y = layer(x);
        expect_close(values_of(y), expected.y.values, tolerance);
        backward(y, place<Matrix<R, R>>(mesh, dy));
        expect_close(values_of(x.grad()), expected.dx.values, tolerance);
        expect_close(values_of(layer.gate_up.grad()), d_gate_up.values, tolerance);
        expect_close(values_of(layer.down.grad()), expected.d_fc2.values, tolerance);
      };
      const auto blocks =
          layer_of<Shared<Mxfp8<>, Interleaved<>>>(mesh, interleaved(gate_up), ref::reshape(down, {32, 3, 32}));
      check(blocks, interleaved(expected.d_fc1));
      const auto x = place<Matrix<R, S0>>(mesh, input);
      expect_close(values_of(Shared<Mxfp8Weights<>, Interleaved<>, Unfused>(blocks)(x)), expected.y.values, tolerance);

      const auto halves = layer_of<Shared<Mxfp8<>, Halves, Unfused>>(mesh, gate_up, down);
      if (size % 2 != 0) return check(halves, expected.d_fc1);
      Expect expect(mesh);
      expect.refusal([&] { halves(x); }, {"would cut an MXFP8 block", "axis tp"});
      expect.refusal([&] { Shared<Mxfp8Weights<>>{halves}; }, {"would cut an MXFP8 block", "axis tp"});

      mesh = with_split<tp>(mesh, MultipleOf{32});
      const auto whole_blocks = layer_of<Shared<Mxfp8<>, Halves, Unfused>>(mesh, gate_up, down);
      check(whole_blocks, expected.d_fc1);
      const auto y = Shared<Mxfp8Weights<>>{whole_blocks}(place<Matrix<R, S0>>(mesh, input));
      expect_close(values_of(y), expected.y.values, tolerance);
      const auto by_blocks = quantize(place<Batch<R, S1>>(mesh, ref::reshape(down, {32, 3, 32})));
      expect.refusal([&] { linear(place<Matrix<R, S1>>(mesh, down), by_blocks); },
                     {"cuts a dimension of MXFP8 blocks"});
    });
  }
}

// Token t chooses experts t % 3 and 3, so that expert 4 has no rows, and 3 more than a block.
struct Experts {
  static constexpr Index tokens = 35;
  static constexpr Index hidden = 96;
  Dense x = mxr::uneven({tokens, hidden}, 1);
  Dense gate_up = mxr::uneven({5, 2, 64, hidden}, 2);
  Dense down = mxr::uneven({5, hidden, 64}, 3);
  Dense weights = mxr::uneven({tokens, 2}, 4);
  Dense dy = mxr::uneven({tokens, hidden}, 5);
  Dense ids = ref::generate({tokens, 2}, [](const Indices& at) { return double(at[1] == 0 ? at[0] % 3 : 3); });
  Values y = Values(x.values.size());
  Values dx = y;
  Values d_weights = weights.values;
  Values d_gate_up, d_down;

  Experts() {
    const Dense arrived = mxr::rounded(x, up);
    for (Index e = 0; e < 5; ++e) {
      Indices slots;
      for (Index slot = 0; slot < 2 * tokens; ++slot) {
        if (ref::item(ids.values, slot) == double(e)) slots.push_back(slot);
      }
      const auto rows = [&](const Dense& all, Index length, Index share) {
        return ref::generate({ref::length_of(slots), length}, [&](const Indices& at) {
          return ref::item(all.values, ref::item(slots, at[0]) / share * length + at[1]);
        });
      };
      const mxr::Mlp one({matrix_of(gate_up, e, hidden), up}, {matrix_of(down, e, 64), up}, rows(arrived, hidden, 2),
                         rows(weights, 1, 1), rows(dy, hidden, 2));
      append(d_gate_up, one.d_fc1);
      append(d_down, one.d_fc2);
      for (Index i = 0; i < ref::length_of(one.y.values); ++i) {
        const Index slot = ref::item(slots, i / hidden);
        ref::item(y, slot / 2 * hidden + i % hidden) += ref::item(one.y.values, i);
        ref::item(dx, slot / 2 * hidden + i % hidden) += ref::item(one.dx.values, i);
        ref::item(d_weights, slot) = ref::item(one.d_scale.values, i / hidden);
      }
    }
  }
};

TEST_CASE("routed experts in MXFP8 match one device, and their tokens travel quantised") {
  const Experts want;
  for (const Sizes& sizes : {Sizes{1, 1}, {2, 2}, {4, 1}}) {
    on_mesh<Plane>(sizes, [&](Plane mesh) {
      const auto layer = layer_of<Routed<Mxfp8<>>>(mesh, want.gate_up, want.down);
      const auto x = place<Matrix<S0, S0>>(mesh, want.x).requires_grad();
      const auto ids = place<Matrix<S0, S0, Index>>(mesh, want.ids);
      const auto weights = place<Matrix<S0, S0>>(mesh, want.weights).requires_grad();
      const auto y = layer(x, ids, weights);
      const Index received = mesh.traffic().bytes_received;
      Routed<FullPrecision>(layer.gate_up, layer.down)(x, ids, weights);
      const Index saved = mesh.traffic().bytes_received - 2 * received;

      // A token arrives once if it has chosen one of this rank's experts: as 3 blocks and a byte of padding.
      const Index first = layer.down.offset<0>();
      const auto is_ours = [&](Index e) { return e >= first && e < first + layer.down.local().extent<0>(); };
      Index arrivals = 0;
      for (Index t = 0; t < Experts::tokens; ++t) {
        const bool is_foreign = t < x.offset<0>() || t >= x.offset<0>() + x.local().extent<0>();
        arrivals += is_foreign && (is_ours(t % 3) || is_ours(3)) ? 1 : 0;
      }
      CHECK(saved == arrivals * (4 * Experts::hidden - (3 * 33 + 1)));

      expect_close(values_of(y), want.y, tolerance);
      backward(y, place<Matrix<R, R>>(mesh, want.dy));
      expect_close(values_of(x.grad()), want.dx, tolerance);
      expect_close(values_of(weights.grad()), want.d_weights, tolerance);
      expect_close(values_of(layer.gate_up.grad()), want.d_gate_up, tolerance);
      expect_close(values_of(layer.down.grad()), want.d_down, tolerance);

      const Routed<Mxfp8Weights<>> stored(layer);
      CHECK(stored.down.local_bytes() * 32 == layer.down.local().size() * 33);
      expect_close(values_of(stored(x, ids, weights)), want.y, tolerance);

      const TopKRouter<float, dyn, dyn, Plane> router(mesh, Shape<dyn, dyn>{5, Experts::hidden}, Key{1}, {.top_k = 2});
      const Shared<Mxfp8<>> shared(mesh, Shape<dyn, dyn>{Experts::hidden, 64}, Key{2});
      const auto routing = router(x);
      expect_close(values_of(MixtureOfExperts(router, stored, Shared<Mxfp8Weights<>>(shared))(x)),
                   values_of(layer(x, routing.experts, routing.weights) + shared(x)), tolerance);
    });
  }
}

}  // namespace
