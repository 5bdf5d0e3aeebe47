// Tensors whose elements are all one value.
#pragma once

#include <concepts>

#include "typeshard/ops/op.hpp"
#include "typeshard/ops/scalar.hpp"

namespace typeshard {

namespace op {

/// Mesh, shape, scalar.
template <class T, class... P>
struct full {
  template <AnyMesh M, AnyShape S, Element Value = int>
  static constexpr InferResult infer() {
    if (!is_number(dtype_of<T>)) return rules::has_operation(dtype_of<T>, kinds::numbers);
    if (!ScalarOrComplex<Value>) return rules::refuse_elements(dtype_of<T>, dtype_of<Value>);
    if (const Status status = check_scalar<Value>(dtype_of<T>); !status.ok()) return status;
    return rules::whole_values(detail::declare<M, P...>(dtype_of<T>, declared_extents<S>, S::is_local));
  }
};

/// Mesh, shape.
template <class T, class... P>
struct ones : op::full<T, P...> {};

}  // namespace op

namespace detail {

template <Element T>
[[gnu::noinline]] Array make_full(const TensorSpec& plan, Number value, const CallSite& site,
                                  [[maybe_unused]] double imaginary = 0) {
  const Traced traced = operation_span(site);
  OpScope scope = scope_of(plan, site);
  Array array = allocate(plan.mesh, checked_layout(plan, site), site);
  const Index count = array->box.count;
  if constexpr (AnyComplex<T>) {
    // The first real part is copied to the others.
    fill_with<RealPart<T>>(*array, 2 * count, imaginary, site);
    fill_with<RealPart<T>>(*array, min(count, 1), value, site);
    if (count > 1)
      array->rank().queue().copy({1, {count - 1}, {{0, 2}}, {0, 2}}, sizeof(T) / 2, array->data, array->data);
  } else {
    fill_with<T>(*array, count, value, site);
  }
  return created(scope, std::move(array), site);
}

}  // namespace detail

/// Every element is `value`. `P...` is Shard or Replicate. No communication.
template <Element T, class... P, detail::AnyMesh M, detail::AnyShape S, Element Value>
auto full(const M& mesh, const S& shape, Value value, detail::SourceLocation where = {}) {
  using Inferred = detail::Infer<op::full<T, P...>, M, S, Value>;
  if constexpr (Inferred::ok) {
    return typename detail::Build<T, M, Inferred>::type(
        detail::make_full<T>({device_mesh_of(mesh), detail::dtype_of<T>, extents_of(shape), detail::packed<Inferred>},
                             detail::real_part(value), {"full", where}, detail::imaginary_part(value)));
  } else {
    detail::Reason<Inferred>::raise();
    return detail::RefusedTensor<T, M>();
  }
}

/// `full` with 1.
template <Element T, class... P, detail::AnyMesh M, detail::AnyShape S>
auto ones(const M& mesh, const S& shape, detail::SourceLocation where = {}) {
  using Inferred = detail::Infer<op::ones<T, P...>, M, S>;
  if constexpr (Inferred::ok) {
    return full<T, P...>(mesh, shape, 1, where);
  } else {
    detail::Reason<Inferred>::raise();
    return detail::RefusedTensor<T, M>();
  }
}

template <class T = void, class... P, detail::AnyMesh M>
  requires(!Element<T>)
auto full(const M& /*mesh*/, const detail::AnyShape auto& /*shape*/, const auto& /*value*/) {
  return detail::misused<detail::rule::element_first, M, T>();
}

template <class T = void, class... P, detail::AnyMesh M>
  requires(!Element<T>)
auto ones(const M& /*mesh*/, const detail::AnyShape auto& /*shape*/) {
  return detail::misused<detail::rule::element_first, M, T>();
}

}  // namespace typeshard
