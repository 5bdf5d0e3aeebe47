// The placement rule of each operation that computes.
#pragma once

#include <initializer_list>

#include "typeshard/core/kernel_arguments.hpp"
#include "typeshard/sharding/alignment.hpp"

namespace typeshard::detail {

enum class Side : std::uint8_t { left, right };

// As the dimension to reduce, stands for every one.
inline constexpr int all_dims = 1 << 30;

}  // namespace typeshard::detail

namespace typeshard::detail::rules {

constexpr Status refuse_elements(DType a, DType b) {
  return {rule::different_elements, {element_fact(a), element_fact(b, Label::other_element)}};
}
constexpr Status refuse_integer(DType type) { return {rule::needs_floating, {element_fact(type)}}; }
constexpr Status refuse_floating(DType type) { return {rule::needs_integer, {element_fact(type)}}; }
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

// A function of one element at a time, which keeps the layout.
constexpr InferResult pointwise(const Layout& x, Role role, bool floating_only) {
  if (floating_only && !is_floating(x.dtype)) return refuse_integer(x.dtype);
  return partial_axes(x) == 0 ? x : elementwise({{x, 0, role}}, x.dtype).outcome;
}

constexpr InferResult unary(Unary op, const Layout& x) {
  return pointwise(x, op == Unary::negate ? Role::factor : Role::opaque, op > Unary::abs);
}

// Linear, since every rank that holds an element drops it alike.
constexpr InferResult dropout(const Layout& x) { return pointwise(x, Role::factor, true); }

constexpr Aligned binary(Binary op, Broadcast a, Broadcast b) {
  if (a.layout.dtype != b.layout.dtype) return refuse_elements(a.layout.dtype, b.layout.dtype);
  if (op == Binary::add || op == Binary::subtract) a.role = b.role = Role::addend;
  if (op == Binary::multiply) a.role = b.role = Role::factor;
  if (op == Binary::divide && is_floating(a.layout.dtype)) a.role = Role::factor;
  return broadcast({a, b}, compares(op) ? DType::i32 : a.layout.dtype);
}

// A scalar is a replicated tensor of no dimensions.
constexpr Layout scalar_like(const Layout& x) {
  Layout scalar{x.dtype, 0, x.axes};
  for (int a = 0; a < x.axes; ++a) scalar.size[a] = x.size[a];
  return scalar;
}

constexpr InferResult with_scalar(Binary op, const Layout& x, Side scalar_side) {
  const Layout scalar = scalar_like(x);
  return scalar_side == Side::left ? binary(op, {scalar}, {x}).outcome : binary(op, {x}, {scalar}).outcome;
}

constexpr Aligned where(Broadcast condition, Broadcast a, Broadcast b) {
  if (is_floating(condition.layout.dtype)) return refuse_floating(condition.layout.dtype);
  if (a.layout.dtype != b.layout.dtype) return refuse_elements(a.layout.dtype, b.layout.dtype);
  a.role = b.role = Role::addend;
  return broadcast({condition, a, b}, a.layout.dtype);
}

// Whether converting terms converts their sum. Never so for integers, whose sum wraps in the narrower type only.
constexpr bool widens(DType from, DType to) {
  return is_floating(from) && is_floating(to) && size_of(to) > size_of(from);
}

constexpr InferResult cast(const Layout& x, DType to) {
  Layout result = x;
  result.dtype = to;
  const Mask pending = partial_axes(x);
  if (pending == 0 || to == x.dtype) return result;
  if (reduction_of(x) != Reduction::sum) return refuse_placement(rule::partial_extremum, x, first_of(pending));
  if (widens(x.dtype, to)) return result;
  Status status = refuse_placement(rule::partial_cast, x, first_of(pending));
  status.facts[2] = element_fact(x.dtype);
  status.facts[3] = element_fact(to, Label::other_element);
  return status;
}

// x [batch..., in...], w [out..., in...] and bias [out...] give [batch..., out...].
[[gnu::noinline]] constexpr Aligned linear(const Layout& x, const Layout& w, const Layout* bias, int in) {
  if (in < 1 || in > x.dims) return refuse_dims(x, in);
  if (in > w.dims) return refuse_dims(w, in);
  if (!mixes(x.dtype, w.dtype)) return refuse_elements(x.dtype, w.dtype);
  const int batch = x.dims - in;
  const int out = w.dims - in;
  Pattern pattern;
  pattern.dtype = x.dtype;
  pattern.add(x, Role::factor, 0);
  Operand& weight = pattern.add(w, Role::factor, x.dims);
  for (int i = 0; i < in; ++i) weight.label[out + i] = batch + i;
  if (bias != nullptr) {
    if (bias->dims != out) return refuse_dims(*bias, out);
    if (!mixes(x.dtype, bias->dtype)) return refuse_elements(x.dtype, bias->dtype);
    pattern.add(*bias, Role::addend, x.dims);
  }
  pattern.keep(0, batch);
  pattern.keep(x.dims, x.dims + out);
  return pattern;
}

// a [batch..., m, k] and b [batch..., k, n] give [batch..., m, n]. Batches broadcast; a vector has no m or no n.
constexpr Aligned matmul(const Broadcast& a, const Broadcast& b) {
  if (a.layout.dims == 0) return refuse_dims(a.layout, 2);
  if (b.layout.dims == 0) return refuse_dims(b.layout, 2);
  if (!mixes(a.layout.dtype, b.layout.dtype)) return refuse_elements(a.layout.dtype, b.layout.dtype);
  const int a_batch = static_cast<int>(max(a.layout.dims - 2, 0));
  const int b_batch = static_cast<int>(max(b.layout.dims - 2, 0));
  const int m = static_cast<int>(max(a_batch, b_batch));
  const int k = m + 1;
  Pattern pattern;
  pattern.dtype = a.layout.dtype;
  pattern.add(a.layout, Role::factor, k + 1 - a.layout.dims, a.units & dim_range(0, a_batch));
  Operand& right = pattern.add(b.layout, Role::factor, m - b_batch, b.units & dim_range(0, b_batch));
  right.label[b_batch] = k;
  right.label[b_batch + 1] = k + 1;
  pattern.keep(0, a.layout.dims > 1 ? k : m);
  if (b.layout.dims > 1) pattern.keep(k + 1, k + 2);
  return pattern;
}

enum class Reduce : std::uint8_t { sum, mean, max, min };

constexpr Reduction reduction_for(Reduce op) {
  if (op == Reduce::max) return Reduction::max;
  return op == Reduce::min ? Reduction::min : Reduction::sum;
}

// Drops dimensions [begin, end).
constexpr InferResult reduce_range(Reduce op, const Layout& x, int begin, int end) {
  if (op == Reduce::mean && !is_floating(x.dtype)) return refuse_integer(x.dtype);
  Pattern pattern;
  pattern.dtype = x.dtype;
  pattern.reduction = reduction_for(op);
  for (int d = begin; d < end && pattern.reduction != Reduction::sum; ++d) {
    if (x.extent[d] == 0) return Status{rule::empty_reduction, {{Label::dimension, d}, {Label::extent, 0}}};
  }
  pattern.add(x, Role::factor, 0);
  pattern.keep(0, begin);
  pattern.keep(end, x.dims);
  return Aligned(pattern).outcome;
}

constexpr InferResult reduce(Reduce op, const Layout& x, int dim) {
  if (dim == all_dims) return reduce_range(op, x, 0, x.dims);
  if (!has_dim(x, dim)) return refuse_dim(x, dim);
  return reduce_range(op, x, dim_in(x, dim), dim_in(x, dim) + 1);
}

constexpr InferResult softmax(const Layout& x, int dim) {
  if (!has_dim(x, dim)) return refuse_dim(x, dim);
  return pointwise(x, Role::opaque, true);
}

// The layout of the values. The axes that split `dim` exchange their candidates, and end up with the same winners.
constexpr InferResult top_k(const Layout& x, int dim, Index k, bool k_is_known) {
  if (!has_dim(x, dim)) return refuse_dim(x, dim);
  if (const InferResult outcome = pointwise(x, Role::opaque, false); !outcome.ok()) return outcome;
  const int d = dim_in(x, dim);
  if (k_is_known && (k < 0 || (x.extent[d] != dyn && k > x.extent[d]))) {
    return Status{rule::range_outside, {{Label::dimension, d}, {Label::extent, x.extent[d]}, {Label::given, k}}};
  }
  Layout result = replicated_on(x, axes_splitting(x, bit(d)));
  result.extent[d] = k;
  return result;
}

constexpr InferResult argmax(const Layout& x, int dim) {
  if (const InferResult outcome = pointwise(x, Role::opaque, false); !outcome.ok()) return outcome;
  InferResult outcome = reduce(Reduce::max, x, dim);
  outcome.layout = replicated_on(outcome.layout, partial_axes(outcome.layout));
  outcome.layout.dtype = DType::i64;
  return outcome;
}

// Normalises over as many trailing dimensions as the weight has.
constexpr Aligned norm(const Layout& x, const Layout& weight, const Layout* bias) {
  if (!is_floating(x.dtype)) return refuse_integer(x.dtype);
  if (weight.dims == 0) return refuse_dims(weight, 1);
  if (weight.dims > x.dims) return refuse_dims(x, weight.dims);
  if (!mixes(x.dtype, weight.dtype)) return refuse_elements(x.dtype, weight.dtype);
  Pattern pattern;
  pattern.dtype = x.dtype;
  pattern.add(x, Role::opaque, 0);
  pattern.add(weight, Role::opaque, x.dims - weight.dims);
  if (bias != nullptr) {
    if (bias->dims != weight.dims) return refuse_dims(*bias, weight.dims);
    if (bias->dtype != weight.dtype) return refuse_elements(weight.dtype, bias->dtype);
    pattern.add(*bias, Role::opaque, x.dims - weight.dims);
  }
  pattern.keep(0, x.dims);
  return pattern;
}

// [..., 2, features] gives [..., features].
constexpr InferResult swiglu(const Layout& x) {
  if (!is_floating(x.dtype)) return refuse_integer(x.dtype);
  if (x.dims < 2) return refuse_dims(x, 2);
  const int pair = x.dims - 2;
  if (!may_equal(x.extent[pair], 2)) {
    return Status{rule::different_extents,
                  {{Label::dimension, pair}, {Label::extent, x.extent[pair]}, {Label::expected, 2}}};
  }
  Pattern pattern;
  pattern.dtype = x.dtype;
  pattern.add(x, Role::opaque, 0);
  pattern.whole = bit(pair);
  pattern.keep(0, pair);
  pattern.keep(pair + 1, x.dims);
  return Aligned(pattern).outcome;
}

// table [rows, features...] and ids [batch...] give [batch..., features...]: a product with one-hot rows.
constexpr Aligned embedding(const Layout& table, const Layout& ids) {
  if (is_floating(ids.dtype)) return refuse_floating(ids.dtype);
  if (table.dims == 0) return refuse_dims(table, 2);
  Pattern pattern;
  pattern.dtype = table.dtype;
  pattern.add(table, Role::factor, ids.dims);
  pattern.add(ids, Role::opaque, 0);
  pattern.keep(0, ids.dims);
  pattern.keep(ids.dims + 1, ids.dims + table.dims);
  return pattern;
}

// logits [rows..., classes] and targets [rows...] give a replicated scalar, which 16 bits would be too coarse for.
constexpr Aligned cross_entropy(const Layout& logits, const Layout& targets) {
  if (!is_floating(logits.dtype)) return refuse_integer(logits.dtype);
  if (is_floating(targets.dtype)) return refuse_floating(targets.dtype);
  if (logits.dims != targets.dims + 1) return refuse_dims(logits, targets.dims + 1);
  Pattern pattern;
  pattern.add(logits, Role::opaque, 0);
  pattern.add(targets, Role::opaque, 0);
  Aligned aligned(pattern);
  if (!aligned.outcome.ok()) return aligned;
  aligned.outcome = scalar_like(logits);
  if (size_of(logits.dtype) == 2) aligned.outcome.layout.dtype = DType::f32;
  return aligned;
}

}  // namespace typeshard::detail::rules
