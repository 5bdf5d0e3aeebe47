// Evenly spaced values. Each rank computes its own.
#pragma once

#include <concepts>
#include <type_traits>

#include "typeshard/ops/op.hpp"
#include "typeshard/ops/scalar.hpp"

namespace typeshard {
namespace op {

/// Mesh, and the type of its bounds.
template <class T, class... P>
struct arange {
  template <AnyMesh M, class Bound = Index>
  static constexpr InferResult infer() {
    if (!is_one_of(dtype_of<T>, kinds::standard)) return rules::has_operation(dtype_of<T>, kinds::standard);
    if (const Status status = check_scalar<Bound>(dtype_of<T>, AnySize<Bound>); !status.ok()) return status;
    using Size = std::conditional_t<AnySize<Bound>, Bound, Index>;
    return rules::whole_values(detail::declare<M, P...>(dtype_of<T>, {1, {static_size<Size>}}, LocalExtent<Bound>));
  }
};

}  // namespace op

namespace detail {

template <class V>
struct Progression {
  V start, step;

  TYPESHARD_KERNEL V operator()(Index i) const {
    return static_cast<V>(math::wrapping(start) + math::wrapping(step) * math::wrapping(static_cast<V>(i)));
  }
};

template <Device D, Element T>
[[gnu::noinline]] Array make_range(const DeviceMesh& mesh, Packed placements, Number start, Number end, Number step,
                                   SourceLocation where) {
  const CallSite site{"arange", where};
  // As in PyTorch, the count of a floating range comes from a quotient of doubles.
  const Number count = __builtin_ceill(Floating<T> ? static_cast<double>(end - start) / static_cast<double>(step)
                                                   : (end - start) / step);
  if (!(count >= 0 && count <= static_cast<Number>(max_elements)) || (end - start) * step < 0) {
    fail(site, {"arange takes finite bounds, at most 2^58 steps apart, and a step that leads from start towards end"});
  }
  const Extents shape{1, {static_cast<Index>(count)}};
  const TensorSpec plan{mesh, dtype_of<T>, shape, placements};
  const Traced traced = operation_span(site);
  OpScope scope = scope_of(plan, site);
  Array y = allocate(mesh, checked_layout(plan, site), site);
  for (const Number value : {start, count > 0 ? start + (count - 1) * step : start})
    checked_scalar<T>(value, mesh, site);
  using V = std::conditional_t<Floating<T>, double, T>;
  const auto stride = static_cast<V>(static_cast<std::conditional_t<Floating<T>, double, Index>>(count > 1 ? step : 0));
  Kernels<D>::map_indexed(mesh.rank().queue(), Progression<V>{static_cast<V>(start), stride},
                          copy_between(whole_box(y->layout), y->box), y->as<T>());
  return created(scope, std::move(y), site);
}

template <Element T, class Inferred, AnyMesh M>
auto call_arange(const M& mesh, Number start, Number end, Number step, SourceLocation where) {
  if constexpr (Inferred::ok) {
    return typename Build<T, M, Inferred>::type(
        make_range<typename M::device_type, T>(device_mesh_of(mesh), packed<Inferred>, start, end, step, where));
  } else {
    Reason<Inferred>::raise();
    return RefusedTensor<T, M>();
  }
}

}  // namespace detail

/// 0, 1, ..., up to but not including `end`. `P...` is Shard or Replicate. The extent is static if `end` is a static
/// `Global`. No communication.
template <Element T, class... P, detail::AnyMesh M, class End>
  requires detail::Scalar<End> || detail::AnySize<End>
auto arange(const M& mesh, End end, detail::SourceLocation where = {}) {
  return detail::call_arange<T, detail::Infer<op::arange<T, P...>, M, End>>(mesh, 0, detail::real_part(end), 1, where);
}

/// The same from `start`, by `step`.
template <Element T, class... P, detail::AnyMesh M, detail::Scalar Start, detail::Scalar End, detail::Scalar Step = int>
auto arange(const M& mesh, Start start, End end, Step step = 1, detail::SourceLocation where = {}) {
  using Bound = std::conditional_t<std::integral<Start> && std::integral<End> && std::integral<Step>, Index, double>;
  return detail::call_arange<T, detail::Infer<op::arange<T, P...>, M, Bound>>(
      mesh, detail::real_part(start), detail::real_part(end), detail::real_part(step), where);
}

}  // namespace typeshard
