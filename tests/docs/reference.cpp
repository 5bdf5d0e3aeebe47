// What surrounds the fragments of docs/reference.md, for tests/tools/docs.py.
#include <typeshard/typeshard.hpp>

void meshes() {
  // snippet: struct dp : Axis<"dp", 2>
}

struct tp : Axis<"tp", 2> {};
using Line = Mesh<Cpu, tp>;
using Split = Tensor<float, Shape<64, 64>, Line, Shard<0>>;
using Whole = Tensor<float, Shape<64, 64>, Line, Replicate>;

// snippet: static_assert(plan<Split, Whole>.collective(0)

void own_buffers(const Line& mesh, Shape<dyn, 64> shape, float* gradient, float* piece) {
  // snippet: const auto terms = borrow<Partial<>>
}

template <class X>
auto activation(const X& x) {
  // snippet: if constexpr (allowed<op::relu, X>)
}

void both_branches(const Split& split, const Tensor<float, Shape<64>, Line, Partial<>>& terms) {
  activation(split);
  activation(terms);
}
