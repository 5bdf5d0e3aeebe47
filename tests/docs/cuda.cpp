// What surrounds the fragments of docs/cuda.md, for tests/tools/docs.py.
#include <typeshard/cuda.hpp>
#include <vector>

struct tp : Axis<"tp", 2> {};
using Grid = Mesh<Cuda, tp>;
using Batch = Tensor<float, Shape<4, 8>, Grid, Replicate>;

void adoption(const cudaStream_t* streams, const ncclComm_t* comms, void (&body)(Grid)) {
  // snippet: const CudaOptions settings
}

void graphs(const Grid& mesh, const GeluMlp<float, 8, 16, Grid, tp>& model, Batch x,
            const std::vector<Batch>& batches) {
  // snippet: x.mutable_local();
}
