// Tests routers, shared and routed experts, and the layer that they make, against one device.
#include "reference.hpp"

namespace {

using namespace typeshard;
using namespace support;
namespace ref = reference;

struct edp : Axis<"edp"> {};
struct ep : Axis<"ep"> {};
struct etp : Axis<"etp"> {};
using ExpertMesh = Mesh<Device, edp, ep, etp>;

template <class Dp, class Tp, class T = double>
using Tokens = Batch<Dp, Tp, T>;
using Chooser = TopKRouter<double, dyn, dyn, Plane>;
template <class Pairs = Halves, class Path = Fused>
using Shared = SharedExpert<double, dyn, dyn, Plane, tp, Pairs, Path>;
// On the tokens' own mesh, and on another.
using Beside = RoutedExperts<double, dyn, dyn, dyn, Plane, dp, tp>;
using Apart = RoutedExperts<double, dyn, dyn, dyn, ExpertMesh, ep, etp>;

static_assert(Shared<>::is_fused && !Shared<Halves, Unfused>::is_fused && Beside::is_fused);
static_assert(!allowed<op::route, Tokens<R, P>, Chooser::weight_type> &&
              !allowed<op::route, Tokens<R, S2>, Chooser::weight_type>);
static_assert(!allowed<op::expert_layer<Interleaved<32>, 48, tp>, Plane> &&
              !allowed<op::expert_layer<Halves, 48, tp, tp>, Plane> &&
              !allowed<op::expert_layer<Halves, 48, cp>, Plane>);

constexpr RouterOptions deepseek{
    .top_k = 3, .scores = RouterScores::sigmoid, .groups = 3, .top_groups = 2, .normalize = true, .scale = 2.5};

Dense filled(const Indices& shape, double value) { return {shape, Values(std::size_t(ref::count_of(shape)), value)}; }

template <class Layer>
Layer layer_of(const detail::MeshHandle& mesh, const Dense& gate_up, const Dense& down) {
  return Layer(place<typename Layer::gate_up_type>(mesh, gate_up), place<typename Layer::down_type>(mesh, down));
}

template <class Layer, class X>
void check_shared(const Plane& mesh, const Indices& gate_up, const Indices& down) {
  using GateUp = typename Layer::gate_up_type;
  using Down = typename Layer::down_type;
  check_gradients<X, GateUp, Down>(
      mesh, {smooth({2, 3, 3}, 1), smooth(gate_up, 2), smooth(down, 3)},
      [](const X& x, const GateUp& first, const Down& second) { return typed<X>(Layer(first, second)(x)); },
      [](const Denses& in) {
        if (in[1].dims() == 3) return moe::shared(in[0], in[1], in[2]);
        return moe::shared(in[0], moe::halves_of(in[1]), ref::reshape(in[2], {3, in[2].count(1, 3)}));
      });
}

TEST_CASE("a shared expert matches one device, fused or not, in either layout, with or without sequence parallelism") {
  on_planes_and_views([](Plane mesh) {
    check_shared<Shared<>, Tokens<S0, S1>>(mesh, {2, 5, 3}, {3, 5});
    check_shared<Shared<>, Tokens<R, R>>(mesh, {2, 5, 3}, {3, 5});
    check_shared<Shared<Interleaved<2>>, Tokens<S0, S1>>(mesh, {3, 2, 2, 3}, {3, 3, 2});
    check_shared<Shared<Interleaved<2>, Unfused>, Tokens<S0, S1>>(mesh, {3, 2, 2, 3}, {3, 3, 2});
  });
}

TEST_CASE("a shared expert communicates along its own axis only, and never cuts a gate from its up projection") {
  on_mesh<Plane>({3, 2}, [](Plane mesh) {
    Expect expect(mesh);
    const Dense x = smooth({3, 4, 5}, 1);
    const Dense gate_up = smooth({2, 3, 5}, 2);
    const Dense down = smooth({5, 3}, 3);
    const auto layer = layer_of<Shared<>>(mesh, gate_up, down);
    const Index first = 2 * mesh.coordinate(tp{});
    expect.exactly(to_local(layer.gate_up), ref::slice(gate_up, 1, first, first == 0 ? 2 : 1));
    // Of its own [1, 4, 5] doubles, a rank receives a half in each collective.
    expect(layer(place<Tokens<S0, S1>>(mesh, x)), moe::shared(x, gate_up, down), {2, 160});
    expect.refusal([&] { layer(place<Tokens<S0, S1>>(mesh, smooth({3, 4, 6}, 1))); }, {"extent 6, other extent 5"});
    expect.refusal([&] { Shared<Interleaved<2>>(mesh, Shape<dyn, dyn>{4, 5}, Key{1}); }, {"whole blocks", "extent 5"});
  });
}

TEST_CASE("a router chooses and weighs as the reference does, and its balancing loss counts all ranks' tokens") {
  const Dense bias = smooth({6}, 3) * ref::scalar(0.3);
  RouterOptions by_best = deepseek;
  by_best.group_score = GroupScore::best;
  by_best.normalize = false;
  for (const RouterOptions& options : {RouterOptions{.top_k = 2}, deepseek, by_best}) {
    on_mesh<Plane>({2, 3}, [&](Plane mesh) {
      using X = Tokens<S0, S1>;
      Expect expect(mesh);
      const Denses inputs{smooth({3, 4, 3}, 1), smooth({6, 3}, 2)};
      const auto route = [&](const X& x, const Chooser::weight_type& w) {
        return Chooser(w, place<Chooser::bias_type>(mesh, bias), options)(x);
      };
      const moe::Route expected(inputs[0], inputs[1], bias, options);
      const auto routing = route(place<X>(mesh, inputs[0]), place<Chooser::weight_type>(mesh, inputs[1]));
      expect.exactly(routing.experts, expected.ids);
      expect.exactly(typed<Vector<P, P, Index>>(expert_load(routing)), expected.load());
      check_gradients<X, Chooser::weight_type>(
          mesh, inputs, [&](const X& x, const Chooser::weight_type& w) { return route(x, w).weights; },
          [&](const Denses& in) { return moe::Route(in[0], in[1], bias, options).weights; });
      check_gradients<X, Chooser::weight_type>(
          mesh, inputs, [&](const X& x, const Chooser::weight_type& w) { return balance_loss(route(x, w)); },
          [&](const Denses& in) { return moe::Route(in[0], in[1], bias, options).balance_loss(); });
    });
  }
}

TEST_CASE("a loss that rides on a tensor adds its gradient, and leaves the value alone") {
  on_mesh<Plane>({2, 2}, [](Plane mesh) {
    const Dense values = smooth({3, 2, 2}, 1);
    const auto x = place<Tokens<S0, S1>>(mesh, values).requires_grad();
    const auto y = with_loss(x, sum(x * x), 0.25);
    CHECK(values_of(y) == values.values);
    const Dense weights = weighted_backward(y);
    expect_close(values_of(x.grad()), (weights + values * ref::scalar(0.5)).values, 1e-14);
  });
}

TEST_CASE("the selection bias moves against the global load, and bad options are refused") {
  on_mesh<Plane>({2, 1}, [](Plane mesh) {
    Expect expect(mesh);
    Chooser router(mesh, Shape<dyn, dyn>{3, 2}, Key{1}, {});
    router.update_bias(place<Vector<P, P, Index>>(mesh, {{3}, {7, 4, 1}}), 0.25);
    expect.exactly(router.bias, {{3}, {-0.25, 0, 0.25}}, {1, any_bytes});

    // With equal scores and no bias, the lower number wins.
    const auto x = place<Tokens<S0, S1>>(mesh, filled({1, 1, 2}, 0));
    router.bias = {};
    router.options.top_k = 2;
    expect.exactly(router(x).experts, {{1, 1, 2}, {0, 1}});
    router.options.top_k = 4;
    expect.refusal([&] { router(x); }, {"top_k lies between 1 and", "3 experts, top_k 4"});
    router.options = {.groups = 2};
    expect.refusal([&] { router(x); }, {"groups divide the number of experts"});
  });
}

// Six experts, which leave some ranks with none, and five tokens of a sequence, which do too.
template <class X, class Routed>
void check_layer(const Plane& mesh, const typename Routed::mesh_type& experts) {
  static const Denses inputs{smooth({2, 5, 2}, 1), smooth({6, 2}, 2),    smooth({6, 2, 2, 2}, 3),
                             smooth({6, 2, 2}, 4), smooth({2, 3, 2}, 5), smooth({2, 3}, 6)};
  static const Dense bias = smooth({6}, 7) * ref::scalar(0.3);
  const Function reference = [](const Denses& in) { return moe::layer(in, bias, deepseek); };
  const MixtureOfExperts layer(
      Chooser(place<Chooser::weight_type>(mesh, inputs[1]), place<Chooser::bias_type>(mesh, bias), deepseek),
      layer_of<Routed>(experts, inputs[2], inputs[3]), layer_of<Shared<>>(mesh, inputs[4], inputs[5]));
  const X x = place<X>(mesh, inputs[0]);
  expect_close(values_of(layer(x)), reference(inputs).values, 1e-12);

  x.requires_grad();
  layer.router.weight.requires_grad();
  layer.experts.gate_up.requires_grad();
  layer.experts.down.requires_grad();
  layer.shared.gate_up.requires_grad();
  layer.shared.down.requires_grad();
  const Dense weights = weighted_backward(typed<X>(layer(x)));
  static const Denses expected = [&] {
    Denses gradients;
    for (std::size_t k = 0; k < inputs.size(); ++k) gradients.push_back(differences(reference, inputs, k, weights));
    return gradients;
  }();
  std::size_t k = 0;
  for (const Values& gradient : {values_of(x.grad()), values_of(layer.router.weight.grad()),
                                 values_of(layer.experts.gate_up.grad()), values_of(layer.experts.down.grad()),
                                 values_of(layer.shared.gate_up.grad()), values_of(layer.shared.down.grad())}) {
    expect_close(gradient, expected[k++].values, 1e-7);
  }
}

TEST_CASE("the layer and its gradients match one device, with the experts on the tokens' mesh") {
  on_planes_and_views([](Plane mesh) {
    check_layer<Tokens<S0, S1>, Beside>(mesh, mesh);
    check_layer<Tokens<S0, R>, Beside>(mesh, mesh);
    check_layer<Tokens<R, R>, Beside>(mesh, mesh);
    check_layer<Tokens<S0, S1>, Beside>(mesh, refactor<dp, tp>(mesh, {mesh.size(), 1}));
  });
}

TEST_CASE("the layer and its gradients match one device, with the experts on another arrangement of the ranks") {
  for (const Sizes& sizes : {Sizes{1, 4, 1}, {2, 2, 1}, {1, 2, 3}, {3, 1, 2}}) {
    on_mesh_and_view<Plane>({2, sizes[0] * sizes[1] * sizes[2] / 2}, [&](Plane mesh) {
      const auto experts = refactor<edp, ep, etp>(mesh, sizes);
      check_layer<Tokens<S0, S1>, Apart>(mesh, experts);
      check_layer<Tokens<S0, R>, Apart>(mesh, experts);
    });
  }
}

TEST_CASE("replicated tokens meet experts on another mesh with one reduction, and no exchange") {
  using Wide = RoutedExperts<double, dyn, dyn, dyn, Mesh<Device, ep, etp>, ep, etp>;
  on_mesh<Plane>({1, 4}, [](Plane mesh) {
    const auto experts = refactor<ep, etp>(mesh, {2, 2});
    check_layer<Tokens<R, R>, Wide>(mesh, experts);
    const MixtureOfExperts layer(Chooser(mesh, Shape<dyn, dyn>{6, 4}, Key{1}, deepseek),
                                 Wide(experts, Shape<dyn, dyn, dyn>{6, 4, 3}, Key{2}),
                                 Shared<>(mesh, Shape<dyn, dyn>{4, 5}, Key{3}));
    Expect expect(mesh);
    layer(place<Tokens<R, R>>(mesh, smooth({1, 1, 4}, 1)));
    expect.spent({1, any_bytes});
  });
}

TEST_CASE("a token travels once to a rank, however many of its experts live there") {
  on_mesh<Plane>({2, 1}, [](Plane mesh) {
    Expect expect(mesh);
    const Dense x = smooth({2, 2, 7}, 1);
    const Dense gate_up = smooth({4, 2, 3, 7}, 2);
    const Dense down = smooth({4, 7, 3}, 3);
    const auto layer = layer_of<Beside>(mesh, gate_up, down);
    const Dense weights = smooth({2, 2, 2}, 4);
    const auto run = [&](const Dense& ids) {
      return layer(place<Tokens<S0, S1>>(mesh, x), place<Tokens<S0, S1, Index>>(mesh, ids),
                   place<Tokens<S0, S1>>(mesh, weights));
    };
    // Rank 0 sends both its tokens, and rank 1 one. The peer's counts take 28 bytes, a row 56, and its choices 32.
    const Dense ids{{2, 2, 2}, {2, 3, 0, 3, 1, 1, 2, 3}};
    const Index arriving = mesh.rank() + 1;
    expect(run(ids), moe::routed(x, ids, weights, gate_up, down), {4, 28 + arriving * 88 + (3 - arriving) * 56});
    // Only rank 1 has the bad id, and both say so.
    CHECK(mentions(error_of([&] { run({{2, 2, 2}, {0, 1, 0, 1, 0, 1, 0, 4}}); }), "an id is out of range"));
  });
}

TEST_CASE("when every token goes to expert 0, the idle rank joins the backward pass and its gradients are zero") {
  on_mesh<Plane>({2, 1}, [](Plane mesh) {
    using X = Tokens<S0, S1>;
    const Dense ids = filled({2, 2, 1}, 0);
    check_gradients<X, X, Beside::gate_up_type, Beside::down_type>(
        mesh, {smooth({2, 2, 3}, 1), smooth(ids.shape, 2), smooth({2, 2, 2, 3}, 3), smooth({2, 3, 2}, 4)},
        [&](const X& x, const X& weights, const Beside::gate_up_type& gate_up, const Beside::down_type& down) {
          const auto chosen = place<Tokens<S0, S1, Index>>(mesh, ids);
          return recompute([=](const X& in) { return Beside(gate_up, down)(in, chosen, weights); }, x);
        },
        [&](const Denses& in) { return moe::routed(in[0], ids, in[1], in[2], in[3]); });
  });
}

// An input of 1 gives `output`, since silu(50) is 50 to the last bit.
template <class Layer>
Layer constant_expert(const Plane& mesh, const Indices& lead, Index ffn, double output) {
  const Dense gate_up =
      ref::generate(ref::joined(lead, {2, ffn, 1}), [&](const Indices& i) { return i[lead.size()] == 0 ? 50.0 : 1.0; });
  return layer_of<Layer>(mesh, gate_up, filled(ref::joined(lead, {1, ffn}), output / 50 / double(ffn)));
}

TEST_CASE("the shared expert is counted once, and the routing scale applied once and not to it") {
  const auto check = [](const Sizes& sizes, double routed, double scale, double shared, double total) {
    on_mesh<Plane>(sizes, [&](Plane mesh) {
      const Index count = sizes[0];
      const MixtureOfExperts layer(Chooser(mesh, Shape<dyn, dyn>{count, 1}, Key{1}, {.top_k = count, .scale = scale}),
                                   constant_expert<Beside>(mesh, {count}, 8, routed),
                                   constant_expert<Shared<>>(mesh, {}, 8, shared));
      expect_close(values_of(layer(place<Tokens<R, R>>(mesh, filled({1, 1, 1}, 1)))), {total}, 1e-13);
    });
  };
  check({8, 1}, 8, 1, 10, 18);
  check({1, 8}, 8, 1, 10, 18);
  check({2, 2}, 2, 2.5, 1, 6);
}

TEST_CASE("256 experts, top 8, on EP 16 and TP 2 match one device") {
  constexpr RouterOptions options{
      .top_k = 8, .scores = RouterScores::sigmoid, .groups = 8, .top_groups = 4, .normalize = true, .scale = 2.5};
  // The output, and gradients from both meshes.
  const auto run = [&](const Plane& mesh, const Sizes& expert_sizes) {
    const MixtureOfExperts layer(
        Chooser(mesh, Shape<dyn, dyn>{256, 4}, Key{1}, options),
        Apart(refactor<edp, ep, etp>(mesh, expert_sizes), Shape<dyn, dyn, dyn>{256, 4, 2}, Key{2}),
        Shared<>(mesh, Shape<dyn, dyn>{4, 6}, Key{3}));
    const auto x = place<Tokens<S0, S1>>(mesh, smooth({16, 3, 4}, 1)).requires_grad();
    layer.router.weight.requires_grad();
    layer.experts.gate_up.requires_grad();
    const auto y = layer(x);
    weighted_backward(y);
    return std::vector{values_of(y), values_of(x.grad()), values_of(layer.router.weight.grad()),
                       values_of(layer.experts.gate_up.grad())};
  };
  on_mesh<Plane>({16, 2}, [&](Plane mesh) {
    std::vector<Values> expected;
    const Plane alone = submesh<dp, tp>(refactor<cp, dp, tp>(mesh, {32, 1, 1}));
    if (mesh.rank() == 0) expected = run(alone, {1, 1, 1});
    for (const Sizes& expert_sizes : {Sizes{1, 16, 2}, {2, 16, 1}}) {
      const std::vector<Values> got = run(mesh, expert_sizes);
      for (std::size_t k = 0; k < expected.size(); ++k) expect_close(got[k], expected[k], 1e-12);
    }
  });
}

#ifdef TYPESHARD_TEST_CUDA
TEST_CASE("routed experts refuse to be captured in a graph") {
  on_mesh<Plane>({1, 1}, [](Plane mesh) {
    const MixtureOfExperts layer(Chooser(mesh, Shape<dyn, dyn>{2, 4}, Key{1}, {}),
                                 Beside(mesh, Shape<dyn, dyn, dyn>{2, 4, 3}, Key{2}));
    const auto x = place<Tokens<R, R>>(mesh, smooth({1, 2, 4}, 1));
    CHECK(mentions(error_of([&] { CudaGraph(mesh, [&] { layer(x); }).replay(); }), "is being captured cannot"));
  });
}
#endif

}  // namespace
