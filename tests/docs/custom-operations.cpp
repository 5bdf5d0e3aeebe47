// What surrounds the fragments of docs/custom-operations.md, for tests/tools/docs.py.
#include <typeshard/typeshard.hpp>

struct tp : Axis<"tp", 2> {};
using Line = Mesh<Cpu, tp>;

// snippet: struct RowDot

void use(const Tensor<float, Shape<8, 8>, Line, Shard<0>>& x, const Tensor<float, Shape<8>, Line, Replicate>& w) {
  apply_op(RowDot{}, x, w);
}
