// Norms over the last dimension, with their parameters. Every rank holds those whole.
#pragma once

#include "typeshard/nn/linear.hpp"
#include "typeshard/ops/networks.hpp"
#include "typeshard/tensor/tabulate.hpp"

namespace typeshard {
namespace detail {

template <Element T>
void fill_with_ones(const void* /*function*/, const Index* /*first*/, Index count, std::byte* row) {
  for (Index i = 0; i < count; ++i) reinterpret_cast<T*>(row)[i] = T(1);
}

template <AnyTensor W>
W ones(const MeshHandle& mesh, const ShapeValue& shape, SourceLocation where) {
  using T = typename W::element_type;
  return W(make_tabulated<T>(mesh, shape, packed<Traits<W>>, fill_with_ones<T>, nullptr, where));
}

}  // namespace detail

/// `rms_norm` of x [..., Features], which keeps its placements. No communication unless the features are split.
template <detail::Floating T, Index Features, detail::AnyMesh M>
class RmsNorm {
 public:
  using weight_type = TensorOn<T, Shape<Features>, M>;

  weight_type weight;
  double eps = 0;

  RmsNorm() = default;
  /// A weight of ones.
  RmsNorm(const M& mesh, const Shape<Features>& features, double epsilon, detail::SourceLocation where = {})
      : weight(detail::ones<weight_type>(mesh, features, where)), eps(epsilon) {}

  void parameters(auto& list) const { list.add("weight", weight); }

  template <detail::AnyTensor X>
  auto operator()(const X& x, detail::SourceLocation where = {}) const {
    return detail::perform<op::rms_norm>(where, x, weight, eps);
  }
};

/// `layer_norm`, in the same way.
template <detail::Floating T, Index Features, detail::AnyMesh M>
class LayerNorm {
 public:
  using weight_type = TensorOn<T, Shape<Features>, M>;
  using bias_type = weight_type;

  weight_type weight;
  bias_type bias;
  double eps = 0;

  LayerNorm() = default;
  /// A weight of ones, and a bias of zeros.
  LayerNorm(const M& mesh, const Shape<Features>& features, double epsilon, detail::SourceLocation where = {})
      : weight(detail::ones<weight_type>(mesh, features, where)),
        bias(detail::zeros_of<bias_type>(mesh, extents_of(features), where)),
        eps(epsilon) {}

  void parameters(auto& list) const {
    list.add("weight", weight);
    list.add("bias", bias);
  }

  template <detail::AnyTensor X>
  auto operator()(const X& x, detail::SourceLocation where = {}) const {
    return detail::perform<op::layer_norm>(where, x, weight, bias, eps);
  }
};

}  // namespace typeshard
