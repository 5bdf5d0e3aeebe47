// Norms over the last dimension, with their parameters. Every rank holds those whole.
#pragma once

#include "typeshard/nn/linear.hpp"
#include "typeshard/ops/constants.hpp"
#include "typeshard/ops/norm.hpp"

namespace typeshard {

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
      : weight(detail::make_full<T>(detail::spec_of<weight_type>(mesh, extents_of(features)), 1, {"a layer", where})),
        eps(epsilon) {}

  void parameters(auto& list) const { list.add("weight", weight); }

  template <detail::AnyTensor X>
  auto operator()(const X& x, detail::SourceLocation where = {}) const {
    return rms_norm(x, weight, eps, where);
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
      : weight(detail::make_full<T>(detail::spec_of<weight_type>(mesh, extents_of(features)), 1, {"a layer", where})),
        bias(detail::zeros_of<bias_type>(mesh, extents_of(features), where)),
        eps(epsilon) {}

  void parameters(auto& list) const {
    list.add("weight", weight);
    list.add("bias", bias);
  }

  template <detail::AnyTensor X>
  auto operator()(const X& x, detail::SourceLocation where = {}) const {
    return layer_norm(x, weight, bias, eps, where);
  }
};

}  // namespace typeshard
