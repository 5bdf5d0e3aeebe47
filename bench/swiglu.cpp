// Our side of swiglu.py: a tensor- and sequence-parallel SwiGLU block, forward and backward, on RANKS ranks.
//
// It reads "TOKENS HIDDEN FFN", and answers with two sums each of the output and of the three gradients. Then each
// number of calls that it reads gets the seconds of one call as its answer, until a 0 ends the case.
#include <barrier>
#include <cmath>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <iostream>
#include <typeshard/typeshard.hpp>
#include <vector>

#include "timing.hpp"

namespace {

using namespace typeshard;

struct tp : Axis<"tp"> {};

using Line = Mesh<Cpu, tp>;
using Matrix = Shape<dyn, dyn>;
using Block = SwiGluMlp<float, dyn, dyn, Line, tp>;

// The ranks sleep at the barrier while another side runs.
struct Conversation {
  std::barrier<> turn;
  Index number = 0;

  // 0 at the end of the input.
  Index next(const Line& mesh) {
    if (mesh.rank() == 0 && !(std::cin >> number)) number = 0;
    turn.arrive_and_wait();
    const Index own = number;
    turn.arrive_and_wait();
    return own;
  }
};

// Values in [-1, 1] that both sides can compute exactly.
float pattern(Index position, Index seed) {
  const Index at = position + 7919 * seed;
  return static_cast<float>(at % 65521 * (at % 8191 + 17) % 2001 - 1000) / 1000;
}

// The norm, and the product with a pattern.
void print_sums(const Line& mesh, const std::vector<float>& values) {
  double squares = 0;
  double product = 0;
  for (Index i = 0; const double value : values) {
    squares += value * value;
    product += value * pattern(i++, 5);
  }
  if (mesh.rank() == 0) std::printf("%.9g %.9g ", std::sqrt(squares), product);
}

void serve(const Line& mesh, Index tokens, Conversation& conversation) {
  const Index hidden = conversation.next(mesh);
  const Index ffn = conversation.next(mesh);
  const auto first = [&](Index half, Index i, Index j) { return pattern((half * ffn + i) * hidden + j, 1) / 16; };
  const auto second = [&](Index i, Index j) { return pattern(i * ffn + j, 2) / 16; };
  const Block block(tabulate<Shard<1>>(mesh, Shape<2, dyn, dyn>{ffn, hidden}, first).requires_grad(),
                    Block::down_type(tabulate<Shard<1>>(mesh, Matrix{hidden, ffn}, second).requires_grad()));
  const auto rows = [&](Index seed) {
    return tabulate<Shard<0>>(mesh, Matrix{tokens, hidden},
                              [&](Index i, Index j) { return pattern(i * hidden + j, seed); });
  };
  const auto x = rows(3).requires_grad();
  const auto dy = rows(4);
  const auto step = [&] {
    block.gate_up.zero_grad();
    block.down.weight.zero_grad();
    x.zero_grad();
    auto y = block(x);
    backward(y, dy);
    return y;
  };

  print_sums(mesh, to_vector(step()));
  print_sums(mesh, to_vector(x.grad()));
  print_sums(mesh, to_vector(block.gate_up.grad()));
  print_sums(mesh, to_vector(block.down.weight.grad()));
  if (mesh.rank() == 0) std::cout << '\n' << std::flush;
  while (const Index calls = conversation.next(mesh)) {
    step();
    const double seconds = bench::seconds_per_call(step, calls);
    if (mesh.rank() == 0) std::cout << seconds << '\n' << std::flush;
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const Index ranks = argc == 2 ? std::strtol(argv[1], nullptr, 10) : 0;
  if (ranks < 1) throw Error("start this with bench/run swiglu");
  Conversation conversation{std::barrier<>(ranks)};
  launch<Line>({ranks}, [&](const Line& mesh) {
    while (const Index tokens = conversation.next(mesh)) serve(mesh, tokens, conversation);
  });
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "swiglu: %s\n", error.what());
  return 1;
}
