// What surrounds the fragments of docs/gradients.md, for tests/tools/docs.py.
#include <typeshard/typeshard.hpp>

struct tp : Axis<"tp", 2> {};
using Line = Mesh<Cpu, tp>;
using Rows = Tensor<float, Shape<8, 8>, Line, Shard<0>>;
using Whole = Tensor<float, Shape<8, 8>, Line, Replicate>;

void differentiate(const Rows& x, Whole w, const Tensor<Index, Shape<8>, Line, Shard<0>>& targets) {
  // snippet: w.requires_grad();
  // snippet: redistribute_into(w,
}
