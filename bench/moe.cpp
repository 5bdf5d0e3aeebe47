// Our side of moe.py: DeepSeek's mixture-of-experts layer on two ranks, on the weights and inputs that it has written.
//
// It checks its outputs against those in the file. Then each line of standard input, "SIDE TOKENS CALLS", gets the
// seconds of one call as its answer. A side is 0 for EP 2, 1 for experts under TP 2, and 2 for EP 2 without products.
#include <algorithm>
#include <barrier>
#include <cmath>
#include <cstdio>
#include <exception>
#include <iostream>
#include <typeshard/expert_files.hpp>
#include <vector>

#include "timing.hpp"

namespace {

using namespace typeshard;

struct tp : Axis<"tp", 2> {};
struct ep : Axis<"ep"> {};
struct etp : Axis<"etp"> {};

using Line = Mesh<Cpu, tp>;
using Matrix = Shape<dyn, dyn>;
using Routed = RoutedExperts<float, dyn, dyn, dyn, Mesh<Cpu, ep, etp>, ep, etp>;
using Shared = SharedExpert<float, dyn, dyn, Line, tp>;
using Layer = MixtureOfExperts<TopKRouter<float, dyn, dyn, Line>, Routed, Shared>;

constexpr RouterOptions deepseek{
    .top_k = 8, .scores = RouterScores::sigmoid, .groups = 8, .top_groups = 4, .normalize = true, .scale = 2.5};

struct Request {
  std::size_t side = 0;
  Index tokens = 0;
  Index calls = 0;
};

// The ranks sleep at the barrier while the peer runs.
struct Conversation {
  std::barrier<> turn{2};
  Request request;

  Request next(const Line& mesh) {
    if (mesh.rank() == 0 && !(std::cin >> request.side >> request.tokens >> request.calls)) request = {};
    turn.arrive_and_wait();
    const Request own = request;
    turn.arrive_and_wait();
    return own;
  }
};

std::vector<Layer> load_layers(const Line& mesh, const Safetensors& files) {
  const std::vector<Index> down = files.shape("experts.down_proj");
  const Index count = down.at(0);
  const Index hidden = down.at(1);
  const Shape<dyn, dyn, dyn> sizes{count, hidden, down.at(2)};
  const TopKRouter<float, dyn, dyn, Line> router(
      load<float, Replicate>(mesh, Matrix{count, hidden}, files, "gate.weight"),
      load<float, Replicate>(mesh, Shape<dyn>{count}, files, "gate.e_score_correction_bias"), deepseek);
  const auto shared = load_experts<Shared>(
      mesh, Matrix{hidden, down.at(2)}, files,
      {"shared_experts.gate_proj.weight", "shared_experts.up_proj.weight", "shared_experts.down_proj.weight"});
  const StoredExperts names{"experts.gate_up_proj", "", "experts.down_proj"};
  const auto by_expert = refactor<ep, etp>(mesh, {2, 1});
  // Experts of one feature leave routing and dispatch as they are, and next to nothing else.
  return {{router, load_experts<Routed>(by_expert, sizes, files, names), shared},
          {router, load_experts<Routed>(refactor<ep, etp>(mesh, {1, 2}), sizes, files, names), shared},
          {router, Routed(by_expert, Shape<dyn, dyn, dyn>{count, hidden, 1}, Key{1})}};
}

void require_close(const std::vector<float>& got, const std::vector<float>& want) {
  const float largest = std::ranges::max(want);
  for (std::size_t i = 0; i < got.size(); ++i) {
    if (!(std::abs(got[i] - want[i]) <= 1e-4F * largest)) throw Error("the output differs from transformers'");
  }
}

void serve(const Line& mesh, const Safetensors& files, Conversation& conversation) {
  const std::vector<Layer> layers = load_layers(mesh, files);
  const Matrix shape{files.shape("x").at(0), files.shape("x").at(1)};
  // A batch is split between the ranks, and a token that is being decoded is on both.
  const auto batch = load<float, Shard<0>>(mesh, shape, files, "x");
  const auto whole = redistribute<Replicate>(batch);
  const std::vector<float> expected = to_vector(load<float, Replicate>(mesh, shape, files, "y"));
  for (const Layer& layer : {layers[0], layers[1]}) {
    require_close(to_vector(layer(batch)), expected);
    require_close(to_vector(layer(slice<0>(whole, 0, 1))), expected);
  }

  Index token = 0;
  for (Request asked = conversation.next(mesh); asked.calls > 0; asked = conversation.next(mesh)) {
    const Layer& layer = layers.at(asked.side);
    const bench::Work work = [&] {
      if (asked.tokens == 1) layer(slice<0>(whole, token++ % shape.extent<0>(), 1));
      if (asked.tokens > 1) layer(batch);
    };
    work();
    const double seconds = bench::seconds_per_call(work, asked.calls);
    if (mesh.rank() == 0) std::cout << seconds << '\n' << std::flush;
  }
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) throw Error("start this with bench/run moe");
  const Safetensors files(argv[1]);
  Conversation conversation;
  launch<Line>([&](const Line& mesh) { serve(mesh, files, conversation); });
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "moe: %s\n", error.what());
  return 1;
}
