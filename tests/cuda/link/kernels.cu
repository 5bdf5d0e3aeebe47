// Instantiates the core operations' kernels for the real compiler, over element types that reach each of its code
// paths.
#include <cstdint>

#include "keep.hpp"

namespace {

using namespace typeshard;
using namespace typeshard::detail;

template <Floating T>
void keep_floating() {
  Operations<T, T>::template keep_all<op::silu, op::gelu, op::swiglu, op::sum<0>, op::softmax<-1>, op::dropout>();
  Operations<T, T, T>::template keep_all<op::divide>();
  Operations<T, T, T, T>::template keep_all<op::layer_norm, op::linear<>>();
  Operations<Wide<T>, T, Index>::template keep_all<op::cross_entropy>();
  keep(&InfoFor<op::top_k<0>, Cuda, Types<T, Index>, T>::value, &make_normal<Cuda, T>);
}

}  // namespace

void keep_kernels() {
  using I32 = std::int32_t;
  using U32 = std::uint32_t;
  keep_floating<float>();
  keep_floating<double>();
  keep_floating<bf16>();
  Operations<float, float>::keep_all<op::negate, op::relu, op::abs, op::gelu_tanh, op::exp, op::log, op::sqrt, op::tanh,
                                     op::sigmoid>();
  Operations<I32, float, float>::keep_all<op::less, op::less_equal, op::greater, op::greater_equal, op::equal,
                                          op::not_equal>();
  Operations<f16, f16, f16>::keep_all<op::add>();
  Operations<U32, U32, U32>::keep_all<op::subtract>();
  Operations<bf16, bf16, bf16>::keep_all<op::multiply, op::matmul>();
  Operations<Index, Index, Index>::keep_all<op::divide, op::matmul>();
  Operations<U32, U32>::keep_all<op::relu, op::abs>();
  Operations<bf16, Index, bf16, bf16>::keep_all<op::where>();
  Operations<f16, f16, float, float>::keep_all<op::rms_norm>();
  Operations<f16, f16>::keep_all<op::max<0>>();
  Operations<Index, Index>::keep_all<op::min<0>>();
  Operations<Index, I32>::keep_all<op::argmax<0>>();
  Operations<bf16, bf16, I32>::keep_all<op::embedding>();
  keep(&cast_into<Cuda, f16, double>, &cast_into<Cuda, I32, f16>, &cast_into<Cuda, bf16, Index>);
  keep(&Kernels<Cuda>::gemm<Transpose::nt, float, bf16>, &Kernels<Cuda>::gemm<Transpose::nn, bf16, f16>);
}
