// Instantiates the kernels of attention, gradients, optimizers, experts and quantisation for the real compiler.
#include "keep.hpp"
#include "typeshard/experts.hpp"
#include "typeshard/mxfp8.hpp"
#include "typeshard/quantized.hpp"

// Picks the GPU's overload.
template <class... Parameters>
auto* on_gpu(void (*function)(typeshard::Cuda, Parameters...)) {
  return function;
}

void keep_layer_kernels() {
  using namespace typeshard;
  using namespace typeshard::detail;
  using Optimizers = OptimizerKernels<Cuda>;

  keep(on_gpu(attention_forward<bf16, bf16>), on_gpu(attention_forward<float, f16>), on_gpu(attention_backward<bf16>));
  Operations<float, Index>::keep_all<op::rope_rotation>();
  Operations<bf16, bf16, float>::keep_all<op::rope, op::scaled_swiglu<Halves>>();
  keep(&autograd::GradKernelsIn<Cuda, float>::table, &run_kernel<Cuda, RowSum<bf16>>);
  keep(&Optimizers::add_squares<bf16>, &Optimizers::update<bf16, AdamRule>, &Optimizers::update<float, SgdRule>);
  keep(on_gpu(quantized_mm<bf16>));
  keep(&run_kernel<Cuda, mx::Quantization<bf16>>, on_gpu(scaled_mm<float>));
}
