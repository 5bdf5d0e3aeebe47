// A tensor- and sequence-parallel SwiGLU block, with the values that torch_sides.py gives DTensor's.
#pragma once

#include <cmath>
#include <cstdio>
#include <iostream>
#include <typeshard/typeshard.hpp>
#include <vector>

namespace bench {

using namespace typeshard;

struct tp : Axis<"tp"> {};

using Line = Mesh<Cpu, tp>;
using Matrix = Shape<dyn, dyn>;

// Values in [-1, 1] that both sides can compute exactly.
inline float pattern(Index position, Index seed) {
  const Index at = position + 7919 * seed;
  return static_cast<float>(at % 65521 * (at % 8191 + 17) % 2001 - 1000) / 1000;
}

// The norm, and the product with a pattern.
inline void print_sums(const Line& mesh, const std::vector<float>& values) {
  double squares = 0;
  double product = 0;
  for (Index i = 0; const double value : values) {
    squares += value * value;
    product += value * pattern(i++, 5);
  }
  if (mesh.rank() == 0) std::printf("%.9g %.9g ", std::sqrt(squares), product);
}

struct SwiGluCase {
  using Block = SwiGluMlp<float, dyn, dyn, Line, tp>;
  using Rows = Tensor<float, Matrix, Line, Shard<0>>;

  SwiGluCase(const Line& mesh, Index tokens, Index hidden, Index ffn) {
    const auto first = [&](Index half, Index i, Index j) { return pattern((half * ffn + i) * hidden + j, 1) / 16; };
    const auto second = [&](Index i, Index j) { return pattern(i * ffn + j, 2) / 16; };
    block = Block(tabulate<Shard<1>>(mesh, Shape<2, dyn, dyn>{ffn, hidden}, first).requires_grad(),
                  Block::down_type(tabulate<Shard<1>>(mesh, Matrix{hidden, ffn}, second).requires_grad()));
    const auto rows = [&](Index seed) {
      return tabulate<Shard<0>>(mesh, Matrix{tokens, hidden},
                                [&](Index i, Index j) { return pattern(i * hidden + j, seed); });
    };
    x = rows(3).requires_grad();
    dy = rows(4);
  }

  void zero_grad() const {
    block.gate_up.zero_grad();
    block.down.weight.zero_grad();
    x.zero_grad();
  }

  // Forward and backward.
  Rows step() const {
    zero_grad();
    Rows y = block(x);
    backward(y, dy);
    return y;
  }

  // One line, of two sums each of the output and of the three gradients.
  void print_results(const Line& mesh) const {
    print_sums(mesh, to_vector(step()));
    print_sums(mesh, to_vector(x.grad()));
    print_sums(mesh, to_vector(block.gate_up.grad()));
    print_sums(mesh, to_vector(block.down.weight.grad()));
    if (mesh.rank() == 0) std::cout << '\n' << std::flush;
  }

  Block block;
  Rows x, dy;
};

}  // namespace bench
