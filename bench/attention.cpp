// Our side of attention.py, on one rank.
//
// It reads "KIND FILE", and answers with the mean magnitude of a result. Then each number of calls that it reads gets
// the seconds of one call as its answer, until a 0 ends the case.
#include <cmath>
#include <cstdio>
#include <exception>
#include <iostream>
#include <string>
#include <vector>

#include "../examples/encoders/bert.hpp"
#include "timing.hpp"

namespace {

using namespace encoders;
using Line = Mesh<Cpu, tp>;

// `work` gives the result.
void serve(const auto& work) {
  const std::vector<float> values = to_vector(work());
  double total = 0;
  for (const float value : values) total += std::abs(value);
  std::cout << total / static_cast<double>(values.size()) << '\n';
  for (Index calls = 0; std::cin >> calls && calls > 0;) std::cout << bench::seconds_per_call(work, calls) << '\n';
}

std::vector<Index> list_in(const Safetensors& file, const std::string& name) {
  return file.contains(name) ? file.rows<Index>(name, 0, file.shape(name)[0]) : std::vector<Index>();
}

void serve_attention(const Line& mesh, const Safetensors& file, bool has_backward) {
  const std::vector<Index> n = file.shape("q"), settings = list_in(file, "causal_and_window");
  const Shape<dyn, dyn, dyn, dyn> keys{n[0], n[1], n[2], n[3]};
  auto q = load<float, Replicate>(mesh, Shape<dyn, dyn, dyn, 1, dyn>{n[0], n[1], n[2], n[3]}, file, "q");
  auto k = load<float, Replicate>(mesh, keys, file, "k"), v = load<float, Replicate>(mesh, keys, file, "v");
  const auto dy = clone(q);
  const AttentionMask mask(mesh, Matrix{n[0], n[1]},
                           {.lengths = list_in(file, "lengths"), .position_ids = list_in(file, "position_ids")});
  const AttentionOptions options{.causal = settings[0] != 0, .window_left = settings[1]};
  if (!has_backward) return serve([&] { return attention(q, k, v, mask, options); });
  q.requires_grad(), k.requires_grad(), v.requires_grad();
  serve([&] {
    q.zero_grad(), k.zero_grad(), v.zero_grad();
    backward(attention(q, k, v, mask, options), dy);
    return k.grad();
  });
}

// The sentences are packed into one sequence.
void serve_sentences(const Line& mesh, const Safetensors& file, const std::string& folder) {
  const Bert<Line> model(mesh, Pretrained(folder));
  const std::vector<Index> ids = list_in(file, "ids"), lengths = list_in(file, "lengths");
  serve([&] {
    MaskOptions packed;
    for (const Index length : lengths) {
      for (Index i = 0; i < length; ++i) packed.position_ids.push_back(i);
    }
    const Matrix shape{1, std::ssize(ids)};
    return model(distribute<Replicate>(mesh, shape, ids), distribute<Replicate>(mesh, shape, packed.position_ids),
                 zeros<Index, Replicate>(mesh, shape), AttentionMask(mesh, shape, packed));
  });
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) throw Error("start this with bench/run attention");
  std::cout << std::unitbuf;
  launch<Line>({1}, [&](const Line& mesh) {
    for (std::string kind, path; std::cin >> kind && std::getline(std::cin >> std::ws, path);) {
      if (kind == "sentences") {
        serve_sentences(mesh, Safetensors(path), argv[1]);
      } else {
        serve_attention(mesh, Safetensors(path), kind == "backward");
      }
    }
  });
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "attention: %s\n", error.what());
  return 1;
}
