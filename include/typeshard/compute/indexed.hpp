// Operations on arrays that depend on global indices: lookups and random numbers.
#pragma once

#include "typeshard/compute/operands.hpp"
#include "typeshard/core/random.hpp"
#include "typeshard/runtime/data.hpp"

namespace typeshard::detail::compute {

template <Device D, Integer Id>
[[gnu::noinline]] Array embedding(const Array& weights, const Array& tokens, Index padding, const CallSite& site) {
  const DeviceMesh& mesh = enter({&weights, &tokens}, site);
  check_arguments(mesh, {argument_bits(padding)}, site);
  const Aligned aligned = rules::embedding(weights->layout, tokens->layout);
  const Accepted accepted(aligned, mesh, site);
  const Array table = accepted.operand(0, weights);
  const Array ids = accepted.operand(1, tokens);
  Array y = accepted.result();
  const Box& held = table->box;
  Kernels<D>::embed(mesh.rank().queue(), ids->box.count, product(held.extent, 1, held.dims) * table->element_size(),
                    held.offset[0], held.extent[0], y->data, table->data, ids->as<const Id>(),
                    id_guard(mesh, table->layout.extent[0], site));
  if (Tape* tape = recorder(mesh)) {
    tape->record(y, {{&weights, 0, table.get()}, {&tokens, always, ids.get()}},
                 Derivative{Derivative::Of::embedding, padding}, site);
  }
  return y;
}

inline Copy global_positions(const TensorImpl& x) { return copy_between(whole_box(x.layout), x.box); }

template <Device D, Floating T>
[[gnu::noinline]] Array normal(const TensorSpec& plan, Key key, double stddev, const CallSite& site) {
  const Traced traced = operation_span(site);
  OpScope scope = scope_of(plan, site);
  Array y = allocate(plan.mesh, checked_layout(plan, site), site);
  require_scale(stddev, "a standard deviation", plan.mesh, site);
  check_arguments(plan.mesh, {key.seed(), argument_bits(stddev)}, site);
  Kernels<D>::normal(plan.mesh.rank().queue(), global_positions(*y), key.seed(), stddev, y->as<T>());
  return created(scope, std::move(y), site);
}

template <Device D, Floating T>
void drop(const TensorImpl& y, const TensorImpl& x, double p, std::uint64_t key) {
  Kernels<D>::dropout(x.rank().queue(), global_positions(x), key, static_cast<Index>(p * 0x1p32),
                      static_cast<Wide<T>>(p < 1 ? 1 / (1 - p) : 0), y.as<T>(), x.as<const T>());
}

template <Device D, Floating T>
[[gnu::noinline]] Array dropout(const Array& x, double p, Key key, const CallSite& site) {
  const DeviceMesh& mesh = enter({&x}, site);
  require_fraction(p, "a dropout probability", mesh, site);
  check_arguments(mesh, {key.seed(), argument_bits(p)}, site);
  Array y = allocate_result(rules::dropout(x->layout), mesh, site);
  drop<D, T>(*y, *x, p, key.seed());
  return recorded(std::move(y), x, {Derivative::Of::dropout, static_cast<Index>(key.seed()), 0, p}, site);
}

}  // namespace typeshard::detail::compute
