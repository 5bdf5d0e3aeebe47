// Instantiates the core operations' kernels for the real compiler, over element types that reach each of its code
// paths.
#include <cstdint>

#include "keep.hpp"
#include "typeshard/cuda.hpp"

namespace {

using namespace typeshard;
using namespace typeshard::detail;
using K = Kernels<Cuda>;

template <Floating T>
void keep_floating() {
  keep(&K::unary<Unary::silu, T>, &K::unary<Unary::gelu, T>, &K::binary<Binary::divide, T, T>, &K::swiglu<T>);
  keep(&K::reduce<Reduction::sum, T>, &K::best_of_rows<T>, &K::best_of_parts<T>);
  keep(&K::moments<T>, &K::normalise<T, T>, &K::exponentials<T>, &K::softmax<T>);
  keep(&K::logit_sums<T, Index>, &K::sum_losses<Wide<T>, Index>, &K::mean_loss<T>);
  keep(&K::normal<T>, &K::dropout<T>, &K::product<Transpose::nt, T, T>);
}

template <Unary... Op>
void keep_unary() {
  keep(&K::unary<Op, float>...);
}

template <Binary... Op>
void keep_comparisons() {
  keep(&K::binary<Op, std::int32_t, float>...);
}

}  // namespace

void keep_kernels() {
  keep_floating<float>();
  keep_floating<double>();
  keep_floating<bf16>();
  keep_unary<Unary::negate, Unary::relu, Unary::abs, Unary::gelu_tanh, Unary::exp, Unary::log, Unary::sqrt, Unary::tanh,
             Unary::sigmoid>();
  keep_comparisons<Binary::less, Binary::less_equal, Binary::greater, Binary::greater_equal, Binary::equal,
                   Binary::not_equal>();
  keep(&K::binary<Binary::add, f16, f16>, &K::binary<Binary::subtract, std::uint32_t, std::uint32_t>,
       &K::binary<Binary::multiply, bf16, bf16>, &K::binary<Binary::divide, Index, Index>,
       &K::unary<Unary::relu, std::uint32_t>, &K::unary<Unary::abs, std::uint32_t>, &K::slope<Unary::abs, float>,
       &K::select<Index, bf16>);
  keep(&K::cast<f16, double>, &K::cast<std::int32_t, f16>, &K::cast<bf16, Index>, &K::normalise<f16, float>);
  keep(&K::reduce<Reduction::max, f16>, &K::reduce<Reduction::min, Index>, &K::best_of_rows<std::int32_t>);
  keep(&K::embed<std::int32_t>, &K::product<Transpose::nn, Index, Index>, &K::product<Transpose::nt, float, bf16>,
       &K::product<Transpose::nn, bf16, f16>, &K::product_batch<Transpose::tn, bf16>);
}
