// What surrounds the fragments of docs/mxfp8.md, for tests/tools/docs.py.
#include <typeshard/mxfp8_experts.hpp>
#include <typeshard/mxfp8_safetensors.hpp>

struct ep : Axis<"ep"> {};
struct tp : Axis<"tp"> {};
using Line = Mesh<Cpu, tp>;
using Grid = Mesh<Cpu, ep, tp>;

void product(const Line& mesh, const Tensor<bf16, Shape<dyn, 7168>, Line, Replicate>& x) {
  // snippet: auto w = normal<bf16
}

// snippet: template <class Precision>

void layers(const Grid& mesh) {
  // snippet: Experts<Mxfp8<>> trained
}

void write(const Grid& mesh, const Experts<Mxfp8Weights<>>& served) {
  // snippet: Mxfp8Writer writer(
}

void read(const Line& mesh) {
  // snippet: auto q = load_mxfp8
}
