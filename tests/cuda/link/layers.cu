// Instantiates the kernels of attention, gradients, optimizers, experts and MXFP8 for the real compiler.
#include "keep.hpp"
#include "typeshard/experts.hpp"
#include "typeshard/mxfp8.hpp"
#include "typeshard/transformer.hpp"

void keep_layer_kernels() {
  using namespace typeshard;
  using namespace typeshard::detail;
  using Attend = AttentionKernels<Cuda>;
  using Optimizers = OptimizerKernels<Cuda>;
  using Blocks = mx::BlockKernels<Cuda>;

  keep(&Attend::attend<bf16, bf16>, &Attend::attend<float, f16>, &Attend::differentiate<bf16>);
  Operations<float, Index>::keep_all<op::rope_rotation>();
  Operations<bf16, bf16, float>::keep_all<op::rope, op::scaled_swiglu<Halves>>();
  keep(&autograd::GradKernelsIn<Cuda, float>::table, &run_kernel<Cuda, RowSum<bf16>>);
  keep(&Optimizers::add_squares<bf16>, &Optimizers::update<bf16, AdamRule>, &Optimizers::update<float, SgdRule>);
  keep(&Blocks::quantize<bf16>, &Blocks::product<float>);
}
