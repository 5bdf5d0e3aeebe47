// Replays small inputs on which other frameworks have been reported to give a wrong answer, with the right one.
#include "support/expect.hpp"

namespace {

using namespace typeshard;
using namespace support;
namespace ref = reference;
using ref::scalar;

template <class Placed, Index... E>
using Along = Tensor<float, Shape<E...>, Line, Placed>;
using Floats = std::vector<float>;

constexpr Traffic one{1, any_bytes};

// A [1, 1] Partial sum of one term for each rank.
Along<P, 1, 1> terms(const Line& mesh, const Floats& values) {
  return from_local<P>(mesh, Shape<1, 1>{}, View{&item(values, mesh.rank()), LocalShape<1, 1>{}});
}

Dense cell(double value) { return {{1, 1}, {value}}; }

Dense counting(const Sizes& shape, double first = 0) {
  return ref::generate(shape, [&](const Sizes&) { return first++; });
}

TEST_CASE("a row-parallel output is summed once before anything that is not linear") {
  using Column = ColumnParallelLinear<float, 1, 1, Line, tp>;
  static_assert(!allowed<op::column_parallel<tp>, Along<P, 1, 1>, Column::weight_type>);
  static_assert(!allowed<op::relu, Along<P, 1, 1>>);
  on_mesh<Line>({2}, [](Line mesh) {
    Expect expect(mesh);
    const RowParallelLinear<float, 1, 2, Line, tp, P> row(place<Along<S1, 1, 2>>(mesh, {{1, 2}, {3, 4}}));
    const auto pending = row(place<Along<S1, 1, 2>>(mesh, {{1, 2}, {1, 2}}));
    CHECK((piece(pending) == Floats{mesh.rank() == 0 ? 3.0F : 8.0F}));
    const auto reduced = redistribute<R>(pending);
    expect.exactly(reduced, cell(11), one);
    expect.exactly(redistribute<R>(reduced), cell(11));
    expect.exactly(Column(place<Column::weight_type>(mesh, cell(1)))(reduced), cell(11));
    expect.exactly(relu(redistribute<R>(terms(mesh, {3, -2}))), cell(1), one);
  });
}

TEST_CASE("a bias, a scalar or a shared expert is added once, not on every rank") {
  on_mesh<Line>({2}, [](Line mesh) {
    Expect expect(mesh);
    expect.exactly(terms(mesh, {3, 8}) + place<Along<R, 1>>(mesh, {{1}, {100}}), cell(111));
    expect.exactly(sum(place<Along<S0, 10>>(mesh, counting({10}))) + 10, scalar(55));
    expect.exactly(terms(mesh, {3, -1}) * 2.5 + place<Along<R, 1, 1>>(mesh, cell(1)), cell(6));
  });
  on_mesh<Line>({8}, [](Line mesh) {
    Expect(mesh).exactly(terms(mesh, Floats(8, 1)) + place<Along<R, 1, 1>>(mesh, cell(10)), cell(18));
  });
}

TEST_CASE("a sum pending on one axis and a maximum on another never meet") {
  static_assert(!allowed<op::max<0>, Vector<S0, P>> && !allowed<op::sum<0>, Vector<S0, Partial<Max>>>);
  on_mesh<Plane>({2, 2}, [](Plane mesh) {
    const auto sums = sum<1>(place<Matrix<S0, S1>>(mesh, {{2, 2}, {1, 2, 10, 20}}));
    Expect expect(mesh);
    expect.exactly(redistribute<tp, R>(sums), {{2}, {3, 30}}, one);
    expect.exactly(max(redistribute<tp, R>(sums)), scalar(30), one);
  });
}

TEST_CASE("a norm over split and replicated parts counts each element once") {
  on_mesh<Line>({2}, [](Line mesh) {
    Expect expect(mesh);
    const auto split = place<Along<S0, 4>>(mesh, {{4}, {1, 2, 2, 0}});
    const auto whole = place<Along<R, 1>>(mesh, {{1}, {4}});
    expect.exactly(sqrt(redistribute<R>(sum(split * split) + sum(whole * whole))), scalar(5), one);
    expect(sqrt(redistribute<R>(terms(mesh, {20, 100}))), cell(10.954451), one);

    const auto ones = place<Along<R, 4>>(mesh, {{4}, {1, 1, 1, 1}});
    expect(rms_norm(place<Along<S0, 4>>(mesh, {{4}, {1, 1, 3, 3}}), ones, 0),
           {{4}, {0.4472136, 0.4472136, 1.3416408, 1.3416408}}, one);
  });
}

TEST_CASE("a rank with an empty piece neither crashes nor wins a maximum") {
  on_mesh<Line>({8}, [](Line mesh) {
    const auto experts = place<Along<S0, 20>>(mesh, counting({20}, -30));
    CHECK(experts.local().size() == (mesh.rank() < 6 ? 3 : 2 * (7 - mesh.rank())));
    Expect(mesh).exactly(max(experts), scalar(-11));
  });
}

TEST_CASE("a reshape is not allowed to relabel pieces that would have to move") {
  on_mesh<Line>({6}, [](Line mesh) {
    static_assert(!allowed<op::reshape<>, Along<S1, 12, 8>, Shape<16, 6>>);
    const auto x = place<Along<S1, dyn, dyn>>(mesh, counting({12, 8}));
    Expect(mesh).refusal([&] { reshape<S0>(x, Shape<dyn, dyn>{16, 6}); }, {"would move data", "axis tp"});
  });
}

TEST_CASE("heads and gate/up pairs are dimensions, so no cut falls inside one") {
  on_mesh<Line>({2}, [](Line mesh) {
    const auto fused = place<Along<R, 8>>(mesh, counting({8}));
    const auto heads = [&](Index start, Index each) {
      return reshape(slice<0>(fused, start, 2 * each), Shape<2, dyn>{each});
    };
    const auto qkv = concat<1>(redistribute<S0>(heads(0, 2)), heads(4, 1), heads(6, 1));
    CHECK((piece(qkv) == (mesh.rank() == 0 ? Floats{0, 1, 4, 6} : Floats{2, 3, 5, 7})));

    using Mlp = SwiGluMlp<float, 1, 3, Line, tp>;
    const auto gate_up = place<Mlp::gate_up_type>(mesh, counting({2, 3, 1}));
    CHECK((piece(gate_up) == (mesh.rank() == 0 ? Floats{0, 1, 3, 4} : Floats{2, 5})));
    static_assert(!allowed<op::swiglu, Along<S0, 2, 3>> && !allowed<op::reshape<S1>, Along<R, 6>, Shape<2, 3>>);
    const auto cut = place<Along<S0, 6>>(mesh, counting({6}));
    Expect(mesh).refusal([&] { reshape<S1>(cut, Shape<2, 3>{}); }, {"would move data"});
  });
  on_mesh<Plane>({2, 2}, [](Plane mesh) {
    const auto stored =
        tabulate<Shard<1, 1>, S1>(mesh, Shape<2, 4>{}, [](Index i, Index j) { return float(4 * i + j); });
    CHECK(
        (piece(redistribute<dp, R>(stored)) == (mesh.coordinate(tp{}) == 0 ? Floats{0, 1, 4, 5} : Floats{2, 3, 6, 7})));
  });
}

TEST_CASE("with more ranks than KV heads, each head lies whole on several") {
  on_mesh<Line>({8}, [](Line mesh) {
    const auto flat = place<Along<S0, 512>>(mesh, counting({512}));
    Expect(mesh).refusal([&] { reshape(flat, Shape<4, 128>{}); }, {"would move data"});
    const auto heads = place<Tensor<float, Shape<512>, Plane, S0, R>>(refactor<dp, tp>(mesh, {4, 2}), counting({512}));
    const Floats own = piece(reshape(heads, Shape<4, 128>{}));
    const int head = mesh.rank() / 2;
    CHECK((Values(own.begin(), own.end()) == counting({128}, 128 * head).values));
  });
}

TEST_CASE("a quantisation block is never cut") {
  struct many : Axis<"tp", 32> {};
  static_assert(!allowed<op::reshape<>, Tensor<float, Shape<18432>, Mesh<Device, many>, S0>, Shape<144, 128>>);
  on_mesh<Line>({32}, [](Line mesh) {
    const auto blocks = zeros<float, S0>(mesh, Shape<144, 128>{});
    CHECK(blocks.local().size() == 128 * std::clamp(144 - 5 * mesh.rank(), 0, 5));
    Expect(mesh).refusal([&] { reshape(blocks, Shape<18432>{}); }, {"would move data"});
  });
}

// A split output head cannot be tied to an embedding that is held whole.
static_assert(!std::constructible_from<ColumnParallelLinear<float, 8, 4, Line, tp>, Along<R, 8, 4>>);
static_assert(std::constructible_from<ColumnParallelLinear<float, 8, 4, Line, tp>, Along<S0, 8, 4>>);

TEST_CASE("the loss is the same for replicated and split logits, and divides by the global count") {
  on_mesh<Line>({2}, [](Line mesh) {
    Expect expect(mesh);
    const auto label = place<Tensor<Index, Shape<>, Line, R>>(mesh, scalar(3));
    const auto split = place<Along<S0, 4>>(mesh, counting({4}));
    expect(cross_entropy(place<Along<R, 4>>(mesh, counting({4})), label), scalar(0.4401897));
    expect(cross_entropy(split, label), scalar(0.4401897), one);
    expect(cross_entropy(split, label, {.label_smoothing = 0.1}), scalar(0.5901897), one);

    // The mean of the two ranks' means would be 1.69.
    const auto labels = place<Tensor<Index, Shape<4>, Line, S0>>(mesh, {{4}, {3, -100, 0, 1}});
    expect(cross_entropy(place<Along<S0, 4, 4>>(mesh, counting({4, 4})), labels), scalar(0.4401897 + 5.0 / 3), one);
  });
}

TEST_CASE("random weights are those of one device") {
  on_mesh<Line>({4}, [](Line mesh) {
    const RowParallelLinear<float, 32, 4096, Line, tp> layer(mesh, Shape<32, 4096>{}, Key{1});
    CHECK(std::abs(std::sqrt(to_vector(mean(layer.weight * layer.weight))[0]) - 0.0220) < 2e-4);
  });
  on_mesh<Plane>({2, 2}, [](Plane mesh) {
    const Floats whole = piece(normal<float, R, R>(mesh, Shape<8, 4>{}, Key{1}));
    Expect(mesh).exactly(normal<float, R, S0>(mesh, Shape<8, 4>{}, Key{1}), {{8, 4}, {whole.begin(), whole.end()}});
  });
}

}  // namespace
