// What surrounds the fragments of docs/quantization.md, for tests/tools/docs.py.
#include <typeshard/quantized_files.hpp>

struct tp : Axis<"tp"> {};
using Line = Mesh<Cpu, tp>;

void layer(const Line& mesh, const Tensor<float, Shape<dyn, 576>, Line, Replicate>& x) {
  // snippet: const Gguf file(
}
