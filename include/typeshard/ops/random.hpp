// Random tensors. Each element depends only on the key and its global index, so any mesh gives the same bits.
#pragma once

#include "typeshard/compute/indexed.hpp"
#include "typeshard/core/random.hpp"
#include "typeshard/ops/perform.hpp"

namespace typeshard {
namespace detail {

template <Element T, class... P>
struct Definition<op::normal<T, P...>> {
  template <AnyMesh M, AnyShape S>
  static constexpr InferResult infer() {
    if (!Floating<T>) return rules::refuse_integer(dtype_of<T>);
    return rules::whole_values(declare<M, P...>(dtype_of<T>, declared_extents<S>, S::is_local));
  }
};

template <>
struct Definition<op::dropout> : Operation<op::dropout> {
  static constexpr const char* name = "dropout";
  static constexpr InferResult rule(const Layout& x, std::type_identity<double> /*p*/ = {},
                                    std::type_identity<Key> /*key*/ = {}) {
    return rules::dropout(x);
  }
  template <class D, class T>
  static Array run(const Invocation& call, const Typed<D, T>& x, double p, Key key) {
    return compute::dropout<D, T>(x.array, p, key, call);
  }
};

}  // namespace detail

/// Normal values of mean 0. `P...` is Shard or Replicate. No communication.
template <Element T, class... P, detail::AnyMesh M, detail::AnyShape S>
auto normal(const M& mesh, const S& shape, Key key, double stddev = 1, detail::SourceLocation where = {}) {
  using Inferred = detail::Infer<op::normal<T, P...>, M, S>;
  if constexpr (Inferred::ok) {
    return typename detail::Build<T, M, Inferred>::type(detail::compute::normal<typename M::device_type, T>(
        {device_mesh_of(mesh), detail::dtype_of<T>, extents_of(shape), detail::packed<Inferred>}, key, stddev,
        {"normal", where}));
  } else {
    detail::Reason<Inferred>::raise();
    return detail::RefusedTensor<T, M>();
  }
}

/// Zeroes each element with probability p, and divides the others by 1 - p. Keeps x's type, which may be
/// `Partial<Sum>`. No communication.
template <detail::AnyTensor X>
auto dropout(const X& x, double p, Key key, detail::SourceLocation where = {}) {
  return detail::perform<op::dropout>(where, x, p, key);
}

}  // namespace typeshard
