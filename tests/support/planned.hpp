// Runs `matmul_to` and `linear_to` in placements chosen at run time, and compares them with the reference.
#pragma once

#include <string>
#include <utility>

#include "support/gradients.hpp"

namespace support {

inline Layout layout_for(const typeshard::detail::DeviceMesh& mesh, DType type, const Indices& shape,
                         const oracle::Spots& spots) {
  Layout layout = with_shape(mesh.grid().layout, type, extents_of(shape));
  for (int a = 0; a < layout.axes; ++a) {
    const oracle::Spot& spot = item(spots, a);
    if (spot.kind == 'S') layout.placement[a] = typeshard::detail::shard(spot.dim, spot.depth);
    if (spot.kind == '+') layout.placement[a] = typeshard::detail::partial(Reduction::sum);
  }
  return layout;
}

// One device's product of small integers, which every type and order of summation gives exactly, and its gradients.
struct ProductCase {
  // A third shape is that of a bias.
  ProductCase(bool linear, const std::vector<Indices>& shapes) : is_linear(linear) {
    for (const Indices& shape : shapes) inputs.push_back(reference::integers(shape, std::ssize(inputs) + 1, -2, 2));
    const Function function = [=](const Denses& in) {
      if (!linear) return matmul(in[0], in[1]);
      return in.size() > 2 ? reference::linear(in[0], in[1]) + in[2] : reference::linear(in[0], in[1]);
    };
    result = function(inputs);
    dy = reference::integers(result.shape, 9, -2, 2);
    for (std::size_t k = 0; k < inputs.size(); ++k) {
      gradients.push_back(map(differences(function, inputs, k, dy), [](double value) { return std::round(value); }));
    }
  }

  bool is_linear;
  Denses inputs, gradients;
  Dense result, dy;
};

struct ProductOutcome {
  // Empty if all is right.
  std::string problem;
  // Of the forward pass.
  Traffic traffic;
};

// `inputs` has the placements of each input, and `of_dy` those in which the result's gradient is given.
template <class T, class Product>
ProductOutcome try_product(const typeshard::detail::DeviceMesh& mesh, const ProductCase& given,
                           const std::vector<oracle::Spots>& inputs, const oracle::Spots& of_result,
                           const oracle::Spots& of_dy, Index budget = typeshard::detail::no_budget) {
  namespace detail = typeshard::detail;
  constexpr DType type = detail::dtype_of<T>;
  constexpr detail::Combine sum = detail::Backend<Device>::combine<T, Reduction::sum>;
  const detail::CallSite site{"a test", SourceLocation{}};
  detail::Array in[3];
  for (std::size_t k = 0; k < inputs.size(); ++k) {
    in[k] = array_from(mesh, layout_for(mesh, type, given.inputs[k].shape, inputs[k]), given.inputs[k]);
    detail::autograd::track<Device, T>(in[k], site);
  }
  const Layout wanted = layout_for(mesh, type, given.result.shape, of_result);
  const detail::product_to<Product> product{{pack_placements(wanted), budget, {sum, sum, sum, sum}}};
  const Traffic before = mesh.rank().traffic();
  const detail::Array* const operands[] = {&in[0], &in[1], &in[2]};
  // As if every extent of 1 were static, and so broadcast.
  const detail::UnitDims units = unit_dims(in[0]->layout) | unit_dims(in[1]->layout) << 8U;
  using Info = detail::InfoFor<detail::product_to<Product>, Device, detail::Types<T>, T, T, T>;
  const detail::Array y(run_op(Info::value, &product, operands, units, site.where));
  const Traffic after = mesh.rank().traffic();
  ProductOutcome outcome{{}, {after.collectives - before.collectives, after.bytes_received - before.bytes_received}};
  const auto compare = [&](const char* name, const detail::Array& x, const Dense& expected) {
    const std::vector<T> whole = detail::whole_vector<T>(x, sum, site);
    if (decoded(type, whole.data(), whole.size()) != expected.values) outcome.problem += std::string(name) + "; ";
  };
  if (y->layout != wanted) outcome.problem = "placements; ";
  compare("result", y, given.result);
  const detail::Array dy = array_from(mesh, layout_for(mesh, type, given.dy.shape, of_dy), given.dy);
  detail::run_backward<Device, T>(y, &dy, site);
  for (std::size_t k = 0; k < inputs.size(); ++k) {
    compare(k == 0   ? "left gradient"
            : k == 1 ? "right gradient"
                     : "bias gradient",
            detail::autograd::gradient_of(in[k], site), given.gradients[k]);
  }
  for (std::size_t k = 0; k < inputs.size() && !outcome.problem.empty(); ++k) {
    outcome.problem += describe(in[k]->layout, mesh.names()) + (k + 1 < inputs.size() ? ", " : " -> ");
    if (k + 1 == inputs.size()) outcome.problem += describe(wanted, mesh.names()) + " on " + mesh.describe();
  }
  return outcome;
}

}  // namespace support
