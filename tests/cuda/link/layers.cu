// Instantiates the kernels of attention, gradients, optimizers, experts and MXFP8 for the real compiler.
#include "keep.hpp"
#include "typeshard/cuda.hpp"
#include "typeshard/moe/cuda.cuh"
#include "typeshard/quant/cuda.cuh"

void keep_layer_kernels() {
  using namespace typeshard;
  using namespace typeshard::detail;
  using K = Kernels<Cuda>;
  using Optimizers = OptimizerKernels<Cuda>;
  using Blocks = mx::BlockKernels<Cuda>;

  keep(&K::Attention::attend<bf16, bf16>, &K::Attention::attend<float, f16>, &K::Attention::differentiate<bf16>,
       &K::Attention::dot_rows<bf16>, &K::Attention::add<float>);
  keep(&K::Rope::tabulate<Index>, &K::Rope::rotate<bf16>);
  keep(&K::slope<Unary::gelu, float>, &K::swiglu_gradient<float>, &K::norm_sums<float>, &K::norm_gradient<float>,
       &K::loss_gradient<float, Index>, &K::add_rows<float, Index>, &K::scatter<float>);
  keep(&Optimizers::add_squares<bf16>, &Optimizers::update<bf16, AdamRule>, &Optimizers::update<float, SgdRule>);
  keep(&K::Experts::glu<bf16>, &K::Experts::glu_gradient<bf16>, &K::Experts::sum_rows<bf16>);
  keep(&Blocks::quantize<bf16>, &Blocks::product<float>);
}
