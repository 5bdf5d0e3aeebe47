// Our side of overlap.py: a sequence-parallel SwiGLU block on two MPI processes, whole and in its two parts.
//
// It reads "TOKENS HIDDEN FFN", and answers as swiglu.cpp does. Then each line "CALLS PASSES PART" gets the seconds of
// one call as its answer. PASSES is forward, or both; PART is block, arithmetic or traffic.
#include <cstdio>
#include <exception>
#include <iostream>
#include <string>
#include <typeshard/mpi.hpp>

#include "swiglu_block.hpp"
#include "timing.hpp"

namespace {

using namespace bench;

// The next word of the input, on every rank: a number, or its first letter. 0 at the end.
Index next(const Line& mesh) {
  std::string word = "0";
  if (mesh.rank() == 0) std::cin >> word;
  return broadcast(mesh, Index{word[0] > '9' ? word[0] : std::stoll(word)});
}

void serve(const Line& mesh) {
  const Index tokens = next(mesh);
  const Index hidden = next(mesh);
  const SwiGluCase work(mesh, tokens, hidden, next(mesh));
  work.print_results(mesh);

  // The same GEMMs, each in one piece, on this rank's own copies.
  const auto local = [](const auto& x) { return detach(to_local(x)).requires_grad(); };
  const auto whole = local(redistribute<Replicate>(work.x));
  const auto gate_up = local(work.block.gate_up);
  const auto down = local(work.block.down.weight);
  const auto dy = to_local(redistribute<Replicate>(work.dy));
  const auto terms = redistribute<Partial<>>(work.dy);

  while (const Index calls = next(mesh)) {
    const bool both = next(mesh) == 'b';
    const Index part = next(mesh);
    const auto run = [&] {
      if (part == 't') {
        for (int pass = 0; pass < (both ? 2 : 1); ++pass) {
          redistribute<Replicate>(work.dy);
          redistribute<Shard<0>>(terms);
        }
      } else if (!both) {
        const NoGrad scope(mesh);
        part == 'b' ? void(work.block(work.x)) : void(linear(swiglu(linear(whole, gate_up)), down));
      } else if (part == 'b') {
        work.step();
      } else {
        whole.zero_grad();
        gate_up.zero_grad();
        down.zero_grad();
        const auto y = linear(swiglu(linear(whole, gate_up)), down);
        backward(y, dy);
      }
    };
    run();
    // Both ranks start together.
    const double seconds = seconds_per_call(run, broadcast(mesh, calls));
    // The slower rank's.
    const double other = broadcast(mesh, seconds, 1);
    if (mesh.rank() == 0) std::cout << std::max(seconds, other) << '\n' << std::flush;
  }
}

}  // namespace

int main() try {
  mpi::launch<Line>({2}, serve);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "overlap: %s\n", error.what());
  return 1;
}
