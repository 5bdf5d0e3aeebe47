// What surrounds the fragments of docs/optimizers.md, for tests/tools/docs.py.
#include <functional>
#include <string>
#include <typeshard/train.hpp>

struct tp : Axis<"tp", 2> {};
using Line = Mesh<Cpu, tp>;
using Model = GeluMlp<float, 8, 16, Line, tp>;

Tensor<float, Shape<>, Line, Replicate> loss_of(const Model& model, Index step);

void train(const Line& mesh, const Model& model, Index steps) {
  // snippet: AdamW optimizer(mesh, model,
}

void groups(const Line& mesh, const Model& model) {
  // snippet: const Parameters all
}
