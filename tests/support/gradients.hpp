// Compares gradients with central differences of the unsharded reference, in double precision.
#pragma once

#include <cmath>
#include <cstddef>
#include <functional>
#include <tuple>
#include <utility>
#include <vector>

#include "support/expect.hpp"

namespace support {

using Denses = std::vector<Dense>;
using Function = std::function<Dense(const Denses&)>;

// Values in (-1, 1) of which no two are close, so that nothing sits on a kink or a tie.
inline Dense smooth(const Indices& shape, Index stream) {
  Index position = 0;
  return reference::generate(shape, [&](const Indices&) {
    return std::fmod(double(++position + 7 * stream) * 0.6180339887498949 + 0.123 * double(stream), 1.0) * 2 - 1;
  });
}

inline double dot(const Dense& a, const Dense& b) {
  double total = 0;
  for (std::size_t i = 0; i < a.values.size(); ++i) total += a.values[i] * b.values.at(i);
  return total;
}

// The gradient of dot(function(inputs), weights) with respect to input k.
inline Dense differences(const Function& function, Denses inputs, std::size_t k, const Dense& weights) {
  constexpr double step = 1e-5;
  Dense gradient = inputs[k];
  for (std::size_t i = 0; i < gradient.values.size(); ++i) {
    double& value = inputs[k].values[i];
    const double middle = std::exchange(value, value + step);
    const double above = dot(function(inputs), weights);
    value = middle - step;
    gradient.values[i] = (above - dot(function(inputs), weights)) / (2 * step);
    value = middle;
  }
  return gradient;
}

[[gnu::noinline]] inline void expect_close(const Values& got, const Values& want, double tolerance,
                                           SourceLocation where = {}) {
  double largest = 0;
  for (const double value : want) largest = std::max(largest, std::abs(value));
  if (got.size() != want.size()) ADD_FAIL_CHECK_AT(where.file, where.line, "the sizes differ");
  for (std::size_t i = 0; i < std::min(got.size(), want.size()); ++i) {
    if (std::abs(got[i] - want[i]) <= tolerance * (largest + 1e-2)) continue;
    ADD_FAIL_CHECK_AT(where.file, where.line, "element ", i, " is ", got[i], ", not ", want[i]);
    return;
  }
}

template <class X>
Values values_of(const X& x) {
  const auto whole = to_vector(x);
  return {whole.begin(), whole.end()};
}

// Starts a backward pass at `result`, whatever its placements, and returns the weights that it gave its elements.
template <class Y>
Dense weighted_backward(const Y& result) {
  const auto& node = *array_of(result);
  Dense weights = smooth(shape_of(node.layout), 99);
  const auto gradient = array_from(node.mesh, replicated_on(node.layout, partial_axes(node.layout)), weights);
  typeshard::detail::run_backward<Device, typename Y::element_type>(array_of(result), &gradient,
                                                                    {"a test", SourceLocation{}});
  return weights;
}

template <class... X, std::size_t... K>
std::tuple<X...> tracked(const typeshard::detail::MeshHandle& mesh, const Denses& inputs,
                         std::index_sequence<K...> /*positions*/) {
  return std::tuple<X...>(place<X>(mesh, inputs.at(K)).requires_grad()...);
}

// Places `inputs` as tensors of types X, and checks the gradient of each through `library` against `reference`.
// Integer inputs belong in the functions' captures.
template <class... X, class Library>
void check_gradients(const typeshard::detail::MeshHandle& mesh, const Denses& inputs, const Library& library,
                     const Function& reference, double tolerance = 1e-7, SourceLocation where = {}) {
  const auto leaves = tracked<X...>(mesh, inputs, std::index_sequence_for<X...>{});
  const auto result = std::apply(library, leaves);
  expect_close(values_of(result), reference(inputs).values, tolerance, where);
  const Dense weights = weighted_backward(result);
  const auto gradients = [](const X&... x) { return std::vector<Values>{values_of(x.grad())...}; };
  std::size_t k = 0;
  for (const Values& gradient : std::apply(gradients, leaves)) {
    expect_close(gradient, differences(reference, inputs, k++, weights).values, tolerance, where);
  }
}

}  // namespace support
