// Tests the tensor-parallel layers: their values, and that they communicate along their own axis only.
#include "support/expect.hpp"

namespace {

using namespace typeshard;
using namespace support;
namespace ref = reference;
using ref::sample;

using Flipped = Mesh<Device, tp, dp>;
using Inner = Shard<0, 1>;

template <class M>
using Column = ColumnParallelLinear<float, dyn, dyn, M, tp>;
template <class M, class Output = R>
using Row = RowParallelLinear<float, dyn, dyn, M, tp, Output>;
template <class M, class... Placed>
using Tokens = TensorOn<float, Shape<dyn, dyn>, M, Placed...>;
template <class M, class... Placed>
constexpr bool takes = allowed<op::column_parallel<tp>, Tokens<M, Placed...>, typename Column<M>::weight_type>;

static_assert(takes<Plane, S0, S0> && takes<Plane, P, R> && !takes<Plane, R, P> && !takes<Plane, R, S1>);
// Were tp the first to split the tokens, gathering along it would re-split them along dp.
static_assert(!takes<Plane, Inner, S0> && !takes<Flipped, S0, S0> && takes<Flipped, Inner, S0>);

template <class Layer, class M>
Layer layer_of(const M& mesh, const Dense& weight, const Dense& bias) {
  return Layer(place<typename Layer::weight_type>(mesh, weight), place<typename Layer::bias_type>(mesh, bias));
}

template <class X>
Dense whole_of(const X& x) {
  const auto values = to_vector(x);
  return {shape_of(array_of(x)->layout), {values.begin(), values.end()}};
}

// What moving between whole rows and this rank's share of them takes, if only the ranks along tp take part.
struct Budget {
  Traffic gather, scatter, both, reduce;

  Budget(Index ranks, Index rows, Index own_rows, Index row_bytes)
      : gather{ranks > 1, (rows - own_rows) * row_bytes},
        scatter{ranks > 1, (ranks - 1) * own_rows * row_bytes},
        both{2 * gather.collectives, gather.bytes_received + scatter.bytes_received},
        reduce{ranks > 1, ranks > 1 ? any_bytes : 0} {}
};

// `Whole` is Replicate on tp, and `Split` has the same tokens split further along it.
template <class Whole, class Split>
void check_layers(typename Whole::mesh_type mesh) {
  using M = decltype(mesh);
  Expect expect(mesh);
  for (const Sizes& size : {Sizes{7, 6, 5}, {1, 3, 1}, {0, 2, 3}}) {
    const Index hidden = size[1];
    const Index ffn = size[2];
    const Dense a = sample({size[0], hidden}, 1) * ref::scalar(0.25);
    const Dense w1 = sample({ffn, hidden}, 2);
    const Dense b1 = sample({ffn}, 3);
    const Dense w2 = sample({hidden, ffn}, 4);
    const Dense b2 = sample({hidden}, 5);
    const auto whole = place<Whole>(mesh, a);
    const auto split = place<Split>(mesh, a);
    const Budget budget(mesh.size(tp{}), Index(whole.local().template extent<0>()),
                        Index(split.local().template extent<0>()), hidden * 4);

    const auto up = layer_of<Column<M>>(mesh, w1, b1);
    const auto down = layer_of<Row<M, P>>(mesh, w2, b2);
    const Dense inner = linear(a, w1) + b1;
    const Dense outer = linear(inner, w2) + b2;
    const auto middle = up(whole);
    expect.exactly(middle, inner);
    expect.exactly(typed<std::remove_const_t<decltype(middle)>>(up(split)), inner, budget.gather);
    expect.exactly(Column<M>(up.weight)(whole), linear(a, w1));
    expect.exactly(down(middle), outer);
    expect.exactly(typed<Whole>(Row<M>(down.weight, down.bias)(middle)), outer, budget.reduce);
    expect.exactly(typed<Split>(Row<M, S0>(down.weight, down.bias)(middle)), outer, budget.scatter);

    const GeluMlp<float, dyn, dyn, M, tp> exact(up, down);
    const GeluMlp<float, dyn, dyn, M, tp> approximate(up, down, GeluForm::tanh);
    expect(typed<Whole>(exact(whole)), linear(gelu(inner), w2) + b2, budget.reduce);
    expect(typed<Split>(approximate(split)), linear(gelu_tanh(inner), w2) + b2, budget.both);

    using Gated = SwiGluMlp<float, dyn, dyn, M, tp>;
    const Dense pairs = sample({2, ffn, hidden}, 6);
    const Dense shifts = sample({2, ffn}, 7);
    const auto gate_up = place<typename Gated::gate_up_type>(mesh, pairs);
    const Gated biased(gate_up, place<typename Gated::gate_up_bias_type>(mesh, shifts), down);
    expect(typed<Whole>(biased(whole)), linear(swiglu(linear(a, pairs) + shifts), w2) + b2, budget.reduce);
    expect(typed<Split>(Gated(gate_up, down)(split)), linear(swiglu(linear(a, pairs)), w2) + b2, budget.both);
  }
}

TEST_CASE("layers match one device, with and without sequence parallelism, on any mesh that has their axis") {
  on_planes_and_views(check_layers<Matrix<S0, R>, Matrix<S0, S0>>);
  on_planes<Flipped>(check_layers<Tokens<Flipped, R, S0>, Tokens<Flipped, Inner, S0>>);
  for (const Sizes& sizes : {Sizes{1, 1, 1}, {1, 1, 3}, {2, 1, 2}, {2, 2, 2}}) {
    on_mesh<Cube>(sizes, check_layers<Tokens<Cube, Inner, S0, R>, Tokens<Cube, Inner, S0, Inner>>);
  }
}

TEST_CASE("a layer's all-reduce stays within its own group") {
  on_planes([](Plane mesh) {
    const Row<Plane> layer(mesh, Shape<dyn, dyn>{12, 12}, Key{1});
    const Dense a = sample({6, 12}, 1);
    const Dense expected = linear(a, whole_of(layer.weight));
    const auto x = place<Matrix<S0, S1>>(mesh, a);
    const Index ranks = mesh.size(tp{});
    Expect expect(mesh);
    expect(layer(x), expected, {ranks > 1, 2 * (ranks - 1) * (x.local().extent<0>() * 12 / ranks) * 4});

    // A sum that is pending on another axis passes through, and the bias is counted once there too.
    const Dense bias = sample({12}, 2);
    const Row<Plane> biased(layer.weight, place<Row<Plane>::bias_type>(mesh, bias));
    expect(typed<Matrix<P, R>>(biased(place<Matrix<P, S1>>(mesh, a))), expected + bias, {ranks > 1, any_bytes});

    const auto narrow = place<Matrix<S0, S1>>(mesh, sample({6, 6}, 1));
    expect.refusal([&] { layer(narrow); }, {"extents differ", "extent 12, other extent 6"});
  });
}

TEST_CASE("layers are initialised from their global sizes, alike on any mesh") {
  on_planes([](Plane mesh) {
    Expect expect(mesh);
    const Key key{3};
    const auto xavier = [](const Sizes& shape, Key from) {
      return ref::normal(shape, from.seed()) * ref::scalar(std::sqrt(2.0 / (5 + 6)));
    };
    const ColumnParallelLinear<float, 5, 6, Plane, tp> column(mesh, Shape<5, 6>{}, key);
    expect(typed<Tensor<float, Shape<5, 6>, Plane, R, S0>>(column.weight), xavier({5, 6}, key));
    expect.exactly(column.bias, ref::integers({5}, 0, 0, 1));
    const RowParallelLinear<float, 5, 6, Plane, dp> row(mesh, Shape<5, 6>{}, key, WithBias::no);
    expect(typed<Tensor<float, Shape<5, 6>, Plane, S1, R>>(row.weight), xavier({5, 6}, key));
    CHECK(!row.bias.has_value());

    const GeluMlp<float, dyn, dyn, Plane, tp> plain(mesh, Shape<dyn, dyn>{6, 5}, key);
    expect(plain.up.weight, xavier({5, 6}, key.fold(0)));
    expect(plain.down.weight, xavier({6, 5}, key.fold(1)));
    const SwiGluMlp<float, dyn, dyn, Plane, tp> gated(mesh, Shape<dyn, dyn>{6, 5}, key);
    expect(gated.gate_up, xavier({2, 5, 6}, key.fold(0)));
    expect(gated.down.weight, xavier({6, 5}, key.fold(1)));
  });
}

TEST_CASE("a sequence-parallel norm and two linear layers keep the sequence's length") {
  for (const Index ranks : {1, 2, 3, 4}) {
    on_mesh<Line>({ranks}, [](Line mesh) {
      // A batch of 2 stands for any other, and keeps the reference quick.
      const Dense a = sample({2, 16, 1024}, 1);
      const Dense scale = sample({1024}, 2);
      const ColumnParallelLinear<float, 12, 1024, Line, tp> first(mesh, Shape<12, 1024>{}, Key{1});
      const RowParallelLinear<float, 11, 12, Line, tp, S1> second(mesh, Shape<11, 12>{}, Key{2});
      const Dense hidden = relu(linear(layer_norm(a, scale, scale, 1e-5), whole_of(first.weight)));
      const Dense expected = linear(hidden, whole_of(second.weight));

      const std::vector<float> input(a.values.begin(), a.values.end());
      const auto x = distribute<S1>(mesh, View{input.data(), Shape<2, 16, 1024>{}});
      const auto w = place<Tensor<float, Shape<1024>, Line, R>>(mesh, scale);
      Expect expect(mesh);
      const auto y = second(relu(first(layer_norm(x, w, w, 1e-5))));
      expect(typed<Tensor<float, Shape<2, 16, 11>, Line, S1>>(y), expected, {mesh.size() > 1 ? 2 : 0, any_bytes});
      CHECK(y.local().extent<1>() == x.local().extent<1>());
    });
  }
}

TEST_CASE("a repeated forward pass takes no more memory from the system") {
  on_planes([](Plane mesh) {
    const SwiGluMlp<float, dyn, dyn, Plane, tp> gated(mesh, Shape<dyn, dyn>{48, 70}, Key{1});
    const GeluMlp<float, dyn, dyn, Plane, tp> plain(mesh, Shape<dyn, dyn>{48, 70}, Key{2});
    const auto x = place<Matrix<S0, S0>>(mesh, sample({67, 48}, 1));
    const auto w = place<Vector<R, R>>(mesh, sample({48}, 2));
    const auto forward = [&] { return to_vector(plain(x + gated(rms_norm(x, w, 1e-5)))); };
    const std::vector<float> first = forward();
    const MemoryUse before = mesh.memory();
    for (int pass = 0; pass < 3; ++pass) CHECK((forward() == first));
    CHECK(mesh.memory().system_allocations == before.system_allocations);
    CHECK(mesh.memory().bytes_in_use == before.bytes_in_use);
  });
}

}  // namespace
