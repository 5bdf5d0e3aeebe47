// Compares a DeepSeek-style layer, whose shared expert is tensor-parallel and fused, with an unsharded reference.
// It also shows that passing a global size for a local one, which once broke such a layer, does not compile.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <exception>
#include <string>
#include <vector>

#include "support/command_line.hpp"
#include "support/run.hpp"
#include "typeshard/mxfp8_experts.hpp"

namespace {

using namespace typeshard;

// Attention's mesh has dp and tp; the experts' mesh has ep.
struct dp : Axis<"dp"> {};
struct tp : Axis<"tp"> {};
struct ep : Axis<"ep"> {};

constexpr Index tokens = 30;
constexpr Index hidden = 64;
constexpr Index experts = 16;
constexpr Index expert_ffn = 32;
constexpr Index shared_ffn = 128;
constexpr RouterOptions routing{.top_k = 4, .scores = RouterScores::sigmoid, .normalize = true, .scale = 2.5};

// In MXFP8, a weight's gradient is rounded in blocks of the tokens that one rank has, and a sum that differs in its
// last bit can round to the next value.
template <class Precision>
constexpr double tolerance = std::same_as<Precision, FullPrecision> ? 1e-4 : 1e-2;

// FC1 is a rank-local layer, so it takes this rank's output size. Multiplying that by the TP size is a bug that shows
// only if TP is above 1, when it is no longer twice FC2's inputs. The product is a plain Index, which the layer rejects
// at any TP.
template <class M>
void show_declarations(const M& mesh) {
  using D = typename M::device_type;
  using Layer = GroupedLinear<float, dyn, dyn, D>;
  const auto features = local_extent<tp>(mesh, shared_ffn);
  using Mistaken = decltype(gate_and_up(features) * mesh.size(tp{}));
  static_assert(!allowed<op::grouped_features<>, M, Mistaken, Local<hidden>>);

  const Layer fc1(mesh, 1, gate_and_up(features), Local<hidden>{});
  const Layer fc2(mesh, 1, Local<hidden>{}, features);
  const GroupedMlp mlp(fc1, fc2);
  static_assert(decltype(mlp)::is_fused);
  if (mesh.rank() != 0) return;
  std::printf("GroupedLinear fc1(mesh, 1, gate_and_up(features) * mesh.size(tp{}), hidden);  does not compile:\n  %s\n",
              refusal<op::grouped_features<>, M, Mistaken, Local<hidden>>);
  std::printf("GroupedLinear fc1(mesh, 1, gate_and_up(features), hidden);  does, and its chain is fused.\n\n");
}

// The output, and then the gradients of the input, the router, and the routed and shared experts' two weights each.
using Results = std::vector<std::vector<float>>;

template <class M, class Path, class Precision>
using Moe = MixtureOfExperts<
    TopKRouter<float, experts, hidden, M>,
    RoutedExperts<float, experts, hidden, expert_ffn, Mesh<typename M::device_type, ep>, ep, void, Halves, Precision>,
    SharedExpert<float, hidden, shared_ffn, M, tp, Interleaved<32>, Path, Precision>>;

template <class Layer, class X>
Results run_sharded(const Layer& layer, const X& input) {
  const X x = detach(input).requires_grad();
  const auto y = layer(x);
  backward(sum(y * y));
  return {to_vector(y),
          to_vector(x.grad()),
          to_vector(layer.router.weight.grad()),
          to_vector(layer.experts.gate_up.grad()),
          to_vector(layer.experts.down.grad()),
          to_vector(layer.shared.gate_up.grad()),
          to_vector(layer.shared.down.grad())};
}

template <class Precision, int In = 1, class X, class W>
auto product(const X& x, const W& w) {
  if constexpr (std::same_as<Precision, FullPrecision>) {
    return linear<In>(x, w);
  } else {
    return linear<In>(x, w, Precision{});
  }
}

// Every rank computes the whole layer from plain operations, running every expert on every token.
template <class Precision, class Layer, class X>
Results run_unsharded(const Layer& layer, const X& input) {
  const auto mesh = input.mesh();
  const auto whole = [&](const auto& w) {
    const std::vector<float> values = to_vector(w);
    return to_local(distribute<Replicate, Replicate>(mesh, View{values.data(), w.shape()})).requires_grad();
  };
  const auto x = whole(input);
  const auto router = whole(layer.router.weight);
  const auto gate_up = whole(layer.experts.gate_up);
  const auto down = whole(layer.experts.down);
  const auto shared_gate_up = whole(layer.shared.gate_up);
  const auto shared_down = whole(layer.shared.down);

  const auto scores = sigmoid(linear(x, router));
  const auto least = slice<1>(top_k<1>(scores, routing.top_k).values, routing.top_k - 1, Local<1>{});
  const auto chosen = where(scores >= least, scores, 0);
  const auto weights = chosen / reshape(sum<1>(chosen), LocalShape<tokens, 1>{}) * routing.scale;
  const auto gated = swiglu(product<Precision>(x, gate_up)) * reshape(weights, LocalShape<tokens, experts, 1>{});
  const auto y = product<Precision, 2>(gated, transpose<0, 1>(down)) +
                 product<Precision, 2>(swiglu(product<Precision>(x, shared_gate_up)), shared_down);
  backward(sum(y * y));
  return {to_vector(y),
          to_vector(x.grad()),
          to_vector(router.grad()),
          to_vector(gate_up.grad()),
          to_vector(down.grad()),
          to_vector(shared_gate_up.grad()),
          to_vector(shared_down.grad())};
}

// The largest error, relative to the reference's largest value.
double gap(const std::vector<float>& got, const std::vector<float>& want) {
  double largest = 0;
  double worst = 0;
  for (std::size_t i = 0; i < want.size(); ++i) {
    largest = std::max<double>(largest, std::abs(want[i]));
    worst = std::isfinite(got[i]) ? std::max<double>(worst, std::abs(got[i] - want[i])) : HUGE_VAL;
  }
  return worst / largest;
}

template <class Path, class Precision = FullPrecision, class M>
void compare(const M& mesh, const char* path) {
  // All the ranks exchange tokens with each other, and the shared expert's collectives stay within tp.
  const Moe<M, Path, Precision> layer({mesh, {}, Key{1}, routing}, {refactor<ep>(mesh, {mesh.size()}), {}, Key{2}},
                                      {mesh, {}, Key{3}});
  static_assert(decltype(layer.shared)::is_fused == std::same_as<Path, Fused>);
  layer.router.weight.requires_grad();
  layer.experts.gate_up.requires_grad();
  layer.experts.down.requires_grad();
  layer.shared.gate_up.requires_grad();
  layer.shared.down.requires_grad();

  // Sequence parallelism: tp splits the tokens too.
  const auto x = normal<float, Shard<0>, Shard<0>>(mesh, Shape<tokens, hidden>{}, Key{4});
  const Results got = run_sharded(layer, x);
  const Results want = run_unsharded<Precision>(layer, x);
  const double output = gap(got[0], want[0]);
  double gradients = 0;
  for (std::size_t k = 1; k < want.size(); ++k) gradients = std::max(gradients, gap(got[k], want[k]));
  if (!(std::max(output, gradients) <= tolerance<Precision>)) {
    throw Error(std::string("the ") + path + " layer differs from the reference by " +
                std::to_string(std::max(output, gradients)));
  }
  if (mesh.rank() != 0) return;
  std::printf("TP %d, EP %d, %-14s  difference from one device: output %.0e, gradients %.0e\n", int(mesh.size(tp{})),
              int(mesh.size()), path, output, gradients);
}

template <class World>
void show(const World& world) {
  show_declarations(world);
  for (const Index size : {1, 2, 4}) {
    if (world.size() % size != 0) continue;
    const auto mesh = refactor<dp, tp>(world, {world.size() / size, size});
    compare<Fused>(mesh, "fused");
    compare<Unfused>(mesh, "unfused");
    compare<Fused, Mxfp8<>>(mesh, "MXFP8, fused");
    compare<Unfused, Mxfp8<>>(mesh, "MXFP8, unfused");
  }
}

}  // namespace

int main(int argc, char** argv) try {
  Index ranks = example::default_ranks(4);
  std::string device = "cpu";
  CLI::App app(
      "Runs a mixture of experts with a tensor-parallel shared expert, at each TP of 1, 2 and 4 that divides the "
      "ranks.");
  app.add_option("--ranks", ranks, "How many ranks share the work")->check(CLI::Range(1, 256))->capture_default_str();
  example::add_device_option(app, device);
  if (const auto status = example::parse(app, argc, argv)) return *status;
  example::on_device(device, [&](auto chosen) {
    using World = Mesh<decltype(chosen), tp>;
    example::launch<World>({ranks}, show<World>);
  });
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "shared_expert: %s\n", error.what());
  return 1;
}
