// One step of a random program, and three ways to take it: by the reference, by the rule alone, and by the library.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "property/table.hpp"
#include "typeshard/typeshard.hpp"

namespace property {

namespace detail = typeshard::detail;
namespace compute = detail::compute;
namespace rules = detail::rules;
using detail::Array;
using detail::Binary;
using detail::Unary;
using rules::Reduce;
using Arrays = std::vector<Array>;

// clang-format off
enum class Family : std::uint8_t {
  unary, binary, where, swiglu, cast, dropout, linear, matmul, reduce, reduce_all, argmax, top_k, softmax, norm,
  embedding, cross_entropy, transpose, slice, concat, reshape, redistribute
};

// The names in the table. Within a family, they are in the order of the library's enumeration.
inline const std::pair<Family, Texts> families[] = {
    {Family::unary, {"-x", "relu", "abs", "silu", "gelu", "gelu_tanh", "exp", "log", "sqrt", "tanh", "sigmoid"}},
    {Family::binary, {"a + b", "a - b", "a * b", "a / b", "a < b", "a <= b", "a > b", "a >= b", "equal", "not_equal"}},
    {Family::linear, {"linear<In>", "linear<In> with a bias"}},
    {Family::matmul, {"matmul", "matmul by a vector", "matmul of a vector"}},
    {Family::reduce, {"sum<Dim>", "mean<Dim>", "max<Dim>", "min<Dim>"}},
    {Family::reduce_all, {"sum", "mean", "max", "min"}},
    {Family::norm, {"rms_norm", "layer_norm"}},
    {Family::slice, {"slice<Dim>", "split<Dim>"}},
    {Family::where, {"where"}}, {Family::swiglu, {"swiglu"}}, {Family::cast, {"cast<U>"}},
    {Family::dropout, {"dropout"}}, {Family::argmax, {"argmax<Dim>"}}, {Family::top_k, {"top_k<Dim>"}},
    {Family::softmax, {"softmax<Dim>"}}, {Family::embedding, {"embedding"}}, {Family::concat, {"concat<Dim>"}},
    {Family::cross_entropy, {"cross_entropy"}}, {Family::transpose, {"transpose<I, J>"}},
    {Family::reshape, {"reshape"}}, {Family::redistribute, {"redistribute"}},
};
// clang-format on

inline constexpr double eps = 0.01;
inline constexpr std::uint64_t seed = 5;
inline constexpr detail::CallSite site{"a random program", detail::SourceLocation{}};

struct Step {
  Family family = Family::unary;
  int variant = 0;
  std::string name;
  std::vector<Operand> operands;
  // Which operand is the result of the step before, and which is passed as a scalar; or -1.
  Index carried = -1;
  Index scalar = -1;
  int dim = 0;
  int other_dim = 0;
  int inputs = 0;
  Index start = 0;
  Index length = 0;
  double fraction = 0;
  // Whether a reshape's placements are left to the library.
  bool infers = false;
  Prediction expected;
};

inline Dense converted_to(DType type, const Dense& x) {
  if (type == DType::f32) return map(x, [](double v) { return double(float(v)); });
  if (type == DType::f64) return x;
  const double limit = type == DType::i32 ? 0x1p31 : 0x1p63;
  Dense y = truncate(x);
  for (double& value : y.values) value = std::isnan(value) ? 0 : std::clamp(value, -limit, limit - 1);
  return y;
}

inline Dense by_reference(const Step& step, const std::vector<Dense>& in) {
  namespace ref = reference;
  const Dense& x = in[0];
  const Dense& last = in.back();
  const DType type = step.expected.layout.dtype;
  constexpr Dense (*unary[])(const Dense&) = {[](const Dense& a) { return a * ref::scalar(-1); },
                                              ref::relu,
                                              ref::abs,
                                              ref::silu,
                                              ref::gelu,
                                              ref::gelu_tanh,
                                              ref::exp,
                                              ref::log,
                                              ref::sqrt,
                                              ref::tanh,
                                              ref::sigmoid};
  constexpr Dense (*binary[])(const Dense&, const Dense&) = {ref::operator+,
                                                             ref::operator-,
                                                             ref::operator*,
                                                             ref::operator/,
                                                             ref::operator<,
                                                             ref::operator<=,
                                                             [](const Dense& a, const Dense& b) { return b < a; },
                                                             [](const Dense& a, const Dense& b) { return b <= a; },
                                                             ref::equal,
                                                             ref::not_equal};
  constexpr Dense (*reduce[])(const Dense&, Index) = {ref::sum, ref::mean, ref::max, ref::min};
  // clang-format off
  switch (step.family) {
    case Family::unary: return unary[step.variant](x);
    case Family::binary: return is_floating(type) ? binary[step.variant](x, last) : truncate(binary[step.variant](x, last));
    case Family::where: return where(x, in[1], last);
    case Family::swiglu: return swiglu(x);
    case Family::cast: return is_floating(step.operands[0].layout.dtype) || is_floating(type) ? converted_to(type, x) : x;
    case Family::dropout: return dropout(x, step.fraction, seed);
    case Family::linear: return linear(x, in[1], step.inputs) + (in.size() > 2 ? last : ref::scalar(0));
    case Family::matmul: return matmul(x, last);
    case Family::reduce: return reduce[step.variant](x, step.dim);
    case Family::reduce_all: return reduce[step.variant](flatten(x), 0);
    case Family::argmax: return argmax(x, step.dim);
    case Family::top_k: return (type == DType::i64 ? ref::top_indices : ref::top_values)(x, step.dim, step.length);
    case Family::softmax: return softmax(x, step.dim);
    case Family::norm: return in.size() > 2 ? layer_norm(x, in[1], last, eps) : rms_norm(x, last, eps);
    case Family::embedding: return embedding(x, last);
    case Family::cross_entropy: return cross_entropy(x, last, step.fraction);
    case Family::transpose: return transpose(x, step.dim, step.other_dim);
    case Family::slice: return slice(x, step.dim, step.start, step.length);
    case Family::concat: return concat(x, last, step.dim);
    default: return reshape(x, shape_of(step.expected.layout));
  }
  // clang-format on
}

// As the typed front asks at compile time, when some sizes in `in` are dyn.
inline detail::InferResult by_rule(const Step& step, const std::vector<Layout>& in) {
  const Layout& x = in[0];
  const Layout* third = in.size() > 2 ? &in[2] : nullptr;
  const auto operand = [&](std::size_t k) { return rules::Broadcast{in[k], step.operands[k].units}; };
  // clang-format off
  switch (step.family) {
    case Family::unary: return rules::unary(Unary(step.variant), x);
    case Family::binary: return rules::binary(Binary(step.variant), operand(0), operand(1)).outcome;
    case Family::where: return rules::where(operand(0), operand(1), operand(2)).outcome;
    case Family::swiglu: return rules::swiglu(x);
    case Family::cast: return rules::cast(x, step.expected.layout.dtype);
    case Family::dropout: return rules::dropout(x);
    case Family::linear: return rules::linear(x, in[1], third, step.inputs).outcome;
    case Family::matmul: return rules::matmul(operand(0), operand(1)).outcome;
    case Family::reduce: return rules::reduce(Reduce(step.variant), x, step.dim);
    case Family::reduce_all: return rules::reduce(Reduce(step.variant), x, detail::all_dims);
    case Family::argmax: return rules::argmax(x, step.dim);
    case Family::top_k: return rules::top_k(x, step.dim, typeshard::dyn, false);
    case Family::softmax: return rules::softmax(x, step.dim);
    case Family::norm: return rules::norm(x, in[1], third).outcome;
    case Family::embedding: return rules::embedding(x, in[1]).outcome;
    case Family::cross_entropy: return rules::cross_entropy(x, in[1]).outcome;
    case Family::transpose: return rules::transpose(x, step.dim, step.other_dim);
    case Family::slice: return rules::slice(x, step.dim, 0, step.length, true);
    case Family::concat: return rules::concat({in.data(), &in[1]}, step.dim).outcome;
    case Family::reshape: return rules::reshape_to(x, step.expected.layout);
    default: return step.expected.layout;
  }
  // clang-format on
}

// Calls function.template operator()<Enum(value)>(), for a value below Count.
template <class Enum, int Count, class Function>
Array with_constant(int value, Function function) {
  if constexpr (Count > 1) {
    if (value < Count - 1) return with_constant<Enum, Count - 1>(value, function);
  }
  return function.template operator()<Enum(Count - 1)>();
}

// T is double or int32_t. What is only for floating point is called as double, and must refuse before it reads.
template <class T>
Array by_library_as(const Step& step, const Arrays& in) {
  using D = Device;
  using Id = std::int32_t;
  const Array& x = in[0];
  const Array* third = in.size() > 2 ? &in[2] : nullptr;
  const auto operand = [&](std::size_t k) { return compute::Argument{in[k], step.operands[k].units}; };
  // Half of the steps count their dimension from the last.
  const int dim = step.dim - (step.length % 2 == 1 ? x->layout.dims : 0);
  const auto unary = [&]<Unary Op>() {
    return compute::unary<D, std::conditional_t<(Op <= Unary::abs), T, double>, Op>(x, site);
  };
  const auto binary = [&]<Binary Op>() {
    if (step.scalar < 0) return compute::binary<D, T, Op>(operand(0), operand(1), site);
    return compute::binary_with_scalar<D, T, Op>(item(in, 1 - step.scalar), item(step.operands, step.scalar).whole[0],
                                                 step.scalar == 0 ? detail::Side::left : detail::Side::right, site);
  };
  const auto reduce = [&]<Reduce Op>() {
    return compute::reduce<D, T, Op>(x, step.family == Family::reduce ? dim : detail::all_dims, site);
  };
  const auto top_k = [&] {
    const compute::Winners winners = compute::top_k<D, T>(x, dim, step.length, site);
    return step.expected.layout.dtype == DType::i64 ? winners.indices : winners.values;
  };
  const auto combine = [&]<Reduction Op>() {
    return move_now(x, nullptr, pack_placements(step.expected.layout), detail::Backend<D>::combine<T, Op>, site);
  };
  // clang-format off
  switch (step.family) {
    case Family::unary: return with_constant<Unary, 11>(step.variant, unary);
    case Family::binary: return with_constant<Binary, 10>(step.variant, binary);
    case Family::where: return compute::where<D, Id, T>(operand(0), operand(1), operand(2), site);
    case Family::swiglu: return compute::swiglu<D, double>(x, site);
    case Family::dropout: return compute::dropout<D, double>(x, step.fraction, typeshard::Key{seed}, site);
    case Family::linear: return compute::linear<D, T, T>(x, in[1], third, step.inputs, site);
    case Family::matmul: return compute::matmul<D, T, T>(operand(0), operand(1), site);
    case Family::reduce: case Family::reduce_all: return with_constant<Reduce, 4>(step.variant, reduce);
    case Family::argmax: return compute::argmax<D, T>(x, dim, site);
    case Family::top_k: return top_k();
    case Family::softmax: return compute::softmax<D, double>(x, dim, site);
    case Family::norm: return compute::norm<D, double, double>(x, in[1], third, eps, site);
    case Family::embedding: return compute::embedding<D, Id>(x, in[1], -1, site);
    case Family::cross_entropy: return compute::cross_entropy<D, double, Id>(x, in[1], -100, step.fraction, site);
    case Family::transpose: return compute::transpose(x, dim, step.other_dim, site);
    case Family::slice: return compute::slice(x, step.dim, step.start, step.length, site);
    case Family::concat: return compute::concat({&x, &in[1]}, dim, site);
    default: return with_constant<Reduction, 3>(int(reduction_of(x->layout)), combine);
  }
  // clang-format on
}

template <class From>
Array cast_from(const Array& x, DType to) {
  if (to == DType::f32) return compute::cast<Device, float, From>(x, site);
  if (to == DType::f64) return compute::cast<Device, double, From>(x, site);
  return to == DType::i32 ? compute::cast<Device, std::int32_t, From>(x, site)
                          : compute::cast<Device, Index, From>(x, site);
}

inline Array by_library(const Step& step, const Arrays& in) {
  const Array& x = in[0];
  const Layout& target = step.expected.layout;
  const DType type = in.at(step.family == Family::where ? 1 : 0)->layout.dtype;
  if (step.family == Family::reshape) {
    const detail::Extents shape = extents_of(shape_of(target));
    const detail::InferResult placed = step.infers ? rules::reshape(x->layout, shape) : target;
    require(placed.status, x->mesh, site);
    return compute::reshape(x, shape, pack_placements(placed.layout), site);
  }
  if (step.family != Family::cast) {
    return type == DType::f64 ? by_library_as<double>(step, in) : by_library_as<std::int32_t>(step, in);
  }
  if (is_floating(type)) return (type == DType::f32 ? cast_from<float> : cast_from<double>)(x, target.dtype);
  return (type == DType::i32 ? cast_from<std::int32_t> : cast_from<Index>)(x, target.dtype);
}

}  // namespace property
