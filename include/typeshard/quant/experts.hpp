// Experts whose weights are `QuantizedTensor`s. Each expert is a range of the rows of a rank's piece.
#pragma once

#include <algorithm>
#include <concepts>
#include <numeric>
#include <type_traits>

#include "typeshard/moe/experts.hpp"
#include "typeshard/quant/ops.hpp"

namespace typeshard::detail {
namespace quant {

// Of floats, in the shape and splits of `like` [experts, ...], but with `count` in place of the experts, whole.
inline Layout without_experts(const Layout& like, Index count) {
  Layout layout = as_type(replicated_on(like, axes_splitting(like, bit(0))), DType::f32);
  layout.extent[0] = count;
  return layout;
}

// Reproducible mode's `ExpertGemm`. There, the ranks that split FC2's features hold some of its outputs instead.
template <Device D>
void expert_gemm(const TensorImpl& weight, Index expert, UntypedProduct p, const SummedDims& k, const CallSite& site) {
  const Piece& w = piece_of(weight);
  Rank& rank = weight.rank();
  const Index height = w.height / w.box.extent[0];
  const Range rows{expert * height, height};
  const auto in = [&](const Array& x, const Layout& layout) { return move_to(*x, {weight.mesh, layout}, site); };
  if (p.how == Transpose::nn) {
    Array values = allocate(weight.mesh, without_experts(w.held, 1), site);
    decode<D>(rank.queue(), w, rows, {0, std::ssize(w.groups)}, values->as<float>());
    values = in(values, without_experts(weight.layout, 1));
    p.w = DType::f32;
    p.b = values->data;
    return rank.reproducible()->gemm(rank, p, k, site);
  }
  const auto* a = static_cast<const float*>(p.a);
  auto* c = static_cast<float*>(p.c);
  if (w.held == weight.layout) return multiply<D>(rank, w, rows, p.m, a, nullptr, c, site);
  // [rows, 1, features...] and [rows, hidden, 1...]
  Layout inputs = without_experts(weight.layout, p.m), outputs = without_experts(w.held, p.m);
  inputs.extent[1] = 1;
  for (int d = 2; d < outputs.dims; ++d) outputs.extent[d] = 1;
  const Array x = allocate(weight.mesh, inputs, site), y = allocate(weight.mesh, outputs, site);
  std::copy_n(a, p.m * p.k, x->as<float>());
  multiply<D>(rank, w, rows, p.m, in(x, with_placements(inputs, {}))->template as<const float>(), nullptr,
              y->as<float>(), site);
  std::copy_n(in(y, with_placements(outputs, {}))->template as<const float>(), p.m * p.n, c);
}

// The products with some of a piece's rows, which `mx::Gemm` has too.
struct Gemm {
  template <Device D, Activation X>
  static void multiply(Rank& rank, const Piece& w, Range rows, Index m, const X* x, X* y, const CallSite& site) {
    quant::multiply<D>(rank, w, rows, m, x, nullptr, y, site);
  }
  template <Device D, Activation X>
  static void multiply_transposed(Rank& rank, const Piece& w, Range rows, Index m, const X* dy, X* dx,
                                  const CallSite& site) {
    const auto dense = [&](Index n, const X* b, X* c) {
      gemm<D, Transpose::nn>(rank, detail::Product<X, X>{m, n, rows.extent, dy, b, nullptr, c}, site);
    };
    quant::multiply_transposed<D, X>(rank, w, rows, m, dx, dense, site);
  }
};

// `with_inputs`, before an operation starts.
[[gnu::noinline]] inline Array operand_with(const Array& w, int inputs, const CallSite& site) {
  OpState state(usable(w, site).mesh, site);
  return &with_inputs(&state, *w, inputs) == w.get() ? w : with_value_of(state.temporaries->array, w, nullptr, site);
}

}  // namespace quant

template <>
struct PrecisionOf<Quantized> : PrecisionOf<FullPrecision> {
  static ArrayOf<quant::Groups> operand(const base::Handle& stored, SourceLocation where, int inputs = 1) {
    return {quant::operand_with(array_of(stored), inputs, {"a layer", where})};
  }
};

template <Device D, class Gemm, Element X, class W>
  requires(!Element<W>)
struct GroupedProducts<D, Gemm, X, W> {
  using Products = std::conditional_t<std::same_as<Gemm, DefaultGemm>, quant::Gemm, Gemm>;
  // Each call rounds its inputs again.
  static constexpr bool takes_tiles = false;
  // That mode has only the CPU.
  static constexpr ExpertGemm reproducible_gemm = [] {
    if constexpr (std::same_as<D, Cpu> && std::same_as<Gemm, DefaultGemm>)
      return quant::expert_gemm<D>;
    else
      return nullptr;
  }();

  const TensorImpl& weights;
  Index out, in;
  Counts counts;
  const CallSite& site;

  Array forward(const TensorImpl& x) const { return for_each_group(x, in, out, Products::template multiply<D, X>); }
  Array input_gradient(const TensorImpl& dy) const {
    return for_each_group(dy, out, in, Products::template multiply_transposed<D, X>);
  }
  // The weights are frozen.
  static Array weight_gradient(const TensorImpl& /*dy*/, const TensorImpl& /*x*/) { return {}; }

 private:
  // From rows of k values to rows of n.
  Array for_each_group(const TensorImpl& x, Index k, Index n, decltype(&quant::Gemm::multiply<D, X>) multiply) const {
    Array y =
        local_matrix(weights.rank(), dtype_of<X>, std::accumulate(counts.begin(), counts.end(), Index{0}), n, site);
    for (Index group = 0, row = 0; const Index count : counts) {
      multiply(weights.rank(), quant::piece_of(weights), {group++ * out, out}, count, x.as<const X>() + row * k,
               y->as<X>() + row * n, site);
      row += count;
    }
    return y;
  }
};

}  // namespace typeshard::detail
