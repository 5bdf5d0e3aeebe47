// What operations' placement rules are made of.
#pragma once

#include <initializer_list>

#include "typeshard/sharding/alignment.hpp"

namespace typeshard::detail {

// As the dimension to reduce, stands for every one.
inline constexpr int all_dims = 1 << 30;

}  // namespace typeshard::detail

namespace typeshard::detail::rules {

constexpr Status refuse_elements(DType a, DType b) {
  return {rule::different_elements, {element_fact(a), element_fact(b, Label::other_element)}};
}
constexpr Status refuse_integer(DType type) { return {rule::needs_floating, {element_fact(type)}}; }
constexpr Status refuse_floating(DType type) { return {rule::needs_integer, {element_fact(type)}}; }
constexpr Status has_operation(DType type, Kinds set, const Rule& otherwise = rule::lacks_operation) {
  return is_one_of(type, set) ? Status{} : Status{otherwise, {element_fact(type)}};
}
constexpr Status refuse_dims(const Layout& x, Index expected) {
  return {rule::dimension_count, {{Label::dimensions, x.dims}, {Label::expected, expected}}};
}
constexpr Status refuse_dim(const Layout& x, int dim) {
  return {rule::no_such_dimension, {{Label::dimension, dim}, {Label::dimensions, x.dims}}};
}

constexpr bool has_dim(const Layout& x, int dim) { return dim >= -x.dims && dim < x.dims; }
constexpr int dim_in(const Layout& x, int dim) { return dim < 0 ? dim + x.dims : dim; }

// Weights may be stored in any of the types that are computed in fp32.
constexpr bool mixes(DType a, DType b) {
  return a == b || (is_floating(a) && is_floating(b) && a != DType::f64 && b != DType::f64);
}

// An operand of an operation that broadcasts, with the dimensions that its type makes a static 1.
struct Broadcast {
  const Layout& layout;
  Mask units = 0;
  Role role = Role::opaque;
};

// How a rule gets an operand. It takes the form that it needs: a pointer is null if the operand is absent.
struct OperandLayout {
  const Layout* layout = nullptr;
  Mask units = 0;

  constexpr operator const Layout&() const { return *layout; }
  constexpr operator const Layout*() const { return layout; }
  constexpr Broadcast as(Role role) const { return {*layout, units, role}; }
};

// Operands line up at their last dimension.
constexpr Aligned elementwise(std::initializer_list<Broadcast> operands, DType result) {
  Pattern pattern;
  pattern.dtype = result;
  int dims = 0;
  for (const Broadcast& x : operands) dims = x.layout.dims > dims ? x.layout.dims : dims;
  for (const Broadcast& x : operands) pattern.add(x.layout, x.role, dims - x.layout.dims, x.units);
  pattern.keep(0, dims);
  return pattern;
}

// Between operands that lack each other's dimensions, the likely mistake is in how they line up.
constexpr Aligned broadcast(std::initializer_list<Broadcast> operands, DType result) {
  Aligned aligned = elementwise(operands, result);
  if (aligned.outcome.ok()) return aligned;
  Status& status = aligned.outcome.status;
  bool is_shifted = false;
  bool has_terms = false;
  for (const Broadcast& x : operands) {
    is_shifted = is_shifted || (x.layout.dims > 0 && x.layout.dims < aligned.pattern.dims);
    has_terms = has_terms || (status.rule.id == rule::placements_conflict.id &&
                              x.layout.placement[status.facts[0].value].is_partial());
  }
  if (!is_shifted || has_terms) return aligned;
  if (status.rule.id == rule::different_extents.id) status.rule = rule::broadcast_extents;
  if (status.rule.id == rule::placements_conflict.id) status.rule = rule::broadcast_splits;
  return aligned;
}

// A scalar is a replicated tensor of no dimensions.
constexpr Layout scalar_like(const Layout& x) { return with_placements(with_shape(x, x.dtype, {}), {}); }

// A function of one element at a time, which keeps the layout.
constexpr InferResult pointwise(const Layout& x, Role role, bool floating_only) {
  if (floating_only && !is_floating(x.dtype)) return refuse_integer(x.dtype);
  return partial_axes(x) == 0 ? x : elementwise({{x, 0, role}}, x.dtype).outcome;
}

}  // namespace typeshard::detail::rules
