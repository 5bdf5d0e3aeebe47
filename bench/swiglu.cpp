// Our side of swiglu.py: a tensor- and sequence-parallel SwiGLU block, forward and backward, on RANKS ranks.
//
// It reads "TOKENS HIDDEN FFN", and answers with two sums each of the output and of the three gradients. Then each
// number of calls that it reads gets the seconds of one call as its answer, until a 0 ends the case.
#include <barrier>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <iostream>

#include "swiglu_block.hpp"
#include "timing.hpp"

namespace {

using namespace bench;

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

void serve(const Line& mesh, Index tokens, Conversation& conversation) {
  const Index hidden = conversation.next(mesh);
  const SwiGluCase work(mesh, tokens, hidden, conversation.next(mesh));
  const auto step = [&] { work.step(); };
  work.print_results(mesh);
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
