// What surrounds the fragments of docs/coming-from.md, for tests/tools/docs.py.
#include <concepts>
#include <typeshard/typeshard.hpp>

struct tp : Axis<"tp", 2> {};
using Line = Mesh<Cpu, tp>;
using Tokens = Tensor<float, Shape<8, 4>, Line, Shard<0>>;

void by_operations(const Line& mesh) {
  // snippet: auto x = normal
  static_assert(std::same_as<decltype(y), Tokens>);
}

void by_layers(const Line& mesh, const Tokens& x) {
  // snippet: ColumnParallelLinear<
  static_assert(std::same_as<decltype(y), Tokens>);
}
