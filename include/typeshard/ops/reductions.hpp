// Operations along a dimension, which may be split. A negative `Dim` counts from the last.
#pragma once

#include <type_traits>
#include <utility>

#include "typeshard/compute/reduce.hpp"
#include "typeshard/compute/rows.hpp"
#include "typeshard/ops/perform.hpp"

namespace typeshard {
namespace detail {

template <class Op, rules::Reduce Kind, int Dim>
struct ReduceOperation : Operation<Op> {
  static constexpr InferResult rule(const Layout& x) { return rules::reduce(Kind, x, Dim); }
  template <class D, class T>
  static Array run(const Invocation& call, const Typed<D, T>& x) {
    return compute::reduce<D, T, Kind>(x.array, Dim, call);
  }
};

template <int Dim>
struct Definition<op::sum<Dim>> : ReduceOperation<op::sum<Dim>, rules::Reduce::sum, Dim> {
  static constexpr const char* name = "sum";
};
template <int Dim>
struct Definition<op::mean<Dim>> : ReduceOperation<op::mean<Dim>, rules::Reduce::mean, Dim> {
  static constexpr const char* name = "mean";
};
template <int Dim>
struct Definition<op::max<Dim>> : ReduceOperation<op::max<Dim>, rules::Reduce::max, Dim> {
  static constexpr const char* name = "max";
};
template <int Dim>
struct Definition<op::min<Dim>> : ReduceOperation<op::min<Dim>, rules::Reduce::min, Dim> {
  static constexpr const char* name = "min";
};

template <int Dim>
struct Definition<op::softmax<Dim>> : Operation<op::softmax<Dim>> {
  static constexpr const char* name = "softmax";
  static constexpr InferResult rule(const Layout& x) { return rules::softmax(x, Dim); }
  template <class D, class T>
  static Array run(const Invocation& call, const Typed<D, T>& x) {
    return compute::softmax<D, T>(x.array, Dim, call);
  }
};

template <int Dim>
struct Definition<op::argmax<Dim>> : Operation<op::argmax<Dim>> {
  static constexpr const char* name = "argmax";
  static constexpr InferResult rule(const Layout& x) { return rules::argmax(x, Dim); }
  template <class D, class T>
  static Array run(const Invocation& call, const Typed<D, T>& x) {
    return compute::argmax<D, T>(x.array, Dim, call);
  }
};

template <int Dim>
struct Definition<op::top_k<Dim>> : Operation<op::top_k<Dim>> {
  template <AnySize K>
  static constexpr InferResult rule(const Layout& x, std::type_identity<K> /*k*/) {
    if (const Status status = check_scope<K>(x); !status.ok()) return status;
    return rules::top_k(x, Dim, static_size<K>, static_size<K> != dyn);
  }
};

}  // namespace detail

/// Drops dimension `Dim`, or all of them. Over a split dimension the result is `Partial<Sum>`. No communication.
template <int Dim = detail::all_dims, detail::AnyTensor X>
auto sum(const X& x, detail::SourceLocation where = {}) {
  return detail::perform<op::sum<Dim>>(where, x);
}

/// Like `sum`, divided by the global count.
template <int Dim = detail::all_dims, detail::AnyTensor X>
auto mean(const X& x, detail::SourceLocation where = {}) {
  return detail::perform<op::mean<Dim>>(where, x);
}

/// Like `sum`, giving `Partial<Max>`. NaN wins.
template <int Dim = detail::all_dims, detail::AnyTensor X>
auto max(const X& x, detail::SourceLocation where = {}) {
  return detail::perform<op::max<Dim>>(where, x);
}

/// Like `sum`, giving `Partial<Min>`. NaN wins.
template <int Dim = detail::all_dims, detail::AnyTensor X>
auto min(const X& x, detail::SourceLocation where = {}) {
  return detail::perform<op::min<Dim>>(where, x);
}

/// Keeps x's type. Along a split dimension, one collective of two numbers a row.
template <int Dim, detail::AnyTensor X>
auto softmax(const X& x, detail::SourceLocation where = {}) {
  return detail::perform<op::softmax<Dim>>(where, x);
}

/// The 64-bit global index of the largest element along `Dim`: NaN wins, and then the lowest index. Axes that split
/// `Dim` become Replicate, by one collective of one candidate a row.
template <int Dim, detail::AnyTensor X>
auto argmax(const X& x, detail::SourceLocation where = {}) {
  return detail::perform<op::argmax<Dim>>(where, x);
}

/// What `top_k` gives. The two have one shape and the same placements.
template <detail::AnyTensor Values, detail::AnyTensor Indices>
struct TopK {
  Values values;
  Indices indices;
};

/// The k largest elements along `Dim` and their indices, best first, by the rules of `argmax`. The result's extent
/// is static if k is a static `Global`.
template <int Dim, detail::AnyTensor X, detail::AnySize K>
auto top_k(const X& x, K k, detail::SourceLocation where = {}) {
  using Inferred = detail::Infer<op::top_k<Dim>, X, K>;
  using T = typename X::element_type;
  using M = typename detail::Traits<X>::mesh;
  if constexpr (Inferred::ok) {
    using Values = typename detail::Build<T, M, Inferred>::type;
    using Indices = typename detail::Build<Index, M, Inferred>::type;
    auto winners =
        detail::compute::top_k<typename X::device_type, T>(array_of(x), Dim, static_cast<Index>(k), {"top_k", where});
    return TopK<Values, Indices>{Values(std::move(winners.values)), Indices(std::move(winners.indices))};
  } else {
    detail::Reason<Inferred>::raise();
    return TopK<detail::RefusedTensor<T, M>, detail::RefusedTensor<Index, M>>();
  }
}

}  // namespace typeshard
