// Moves a tensor from one layout to another: the only way in which tensors travel between ranks.
#pragma once

#include <concepts>
#include <new>
#include <utility>
#include <vector>

#include "typeshard/backend/cpu/backend.hpp"
#include "typeshard/tensor/tensor.hpp"

namespace typeshard {

namespace op {

/// Tensor; or target mesh, tensor.
template <class... P>
struct redistribute {
  template <AnyTensor X>
  static constexpr InferResult infer() {
    if constexpr (Traits<X>::is_refused) {
      return Status{already_refused};
    } else if constexpr (AnyMesh<typename Traits<X>::mesh>) {
      return rules::place(Traits<X>::declared, {listed<typename Traits<X>::mesh, P>()...});
    } else {
      return Status{rule::local_for_global};
    }
  }

  template <AnyMesh M, AnyTensor X>
  static constexpr InferResult infer() {
    if (Traits<X>::is_refused) return Status{already_refused};
    if (!std::same_as<typename X::device_type, typename M::device_type>) return Status{rule::different_devices};
    return detail::declare<M, P...>(dtype_of<typename X::element_type>, declared_extents<typename X::shape_type>,
                                    X::shape_type::is_local);
  }
};

template <AnyAxis A, BarePlacement P>
struct redistribute<A, P> : op::redistribute<On<A, P>> {};

struct redistribute_into {
  template <AnyTensor Out, AnyTensor X>
  static constexpr InferResult infer() {
    const Status status = check_operands_of<Out, X>(kinds::all);
    return status.ok() ? rules::same_tensor(Traits<Out>::declared, Traits<X>::declared) : status;
  }
};

struct item {
  static constexpr Status rule(const Layout& x) {
    const Index count = product(x.extent, 0, x.dims);
    return may_equal(count, 1) ? Status{} : Status{rule::not_one_element, {{Label::given, count}}};
  }
  template <AnyTensor X>
  static constexpr InferResult infer() {
    return Traits<X>::is_refused ? Status{already_refused} : rule(Traits<X>::declared);
  }
};

}  // namespace op

namespace detail {

// Only a program that has a Partial value of some type and kind compiles the kernel that reduces it.
template <AnyTensor X>
constexpr Combine combine_for() {
  if constexpr (partial_axes(Traits<X>::declared) == 0) {
    return nullptr;
  } else {
    return Backend<typename X::device_type>::template combine<typename X::element_type,
                                                              reduction_of(Traits<X>::declared)>;
  }
}

[[gnu::noinline]] inline Released redistributed(const base::Handle& x, Packed placements, Combine combine,
                                                SourceLocation where) {
  return Released{move_now(array_of(x), nullptr, placements, combine, {"redistribute", where}).release()};
}

// `count` elements of x's type, which fill(pointer) writes.
template <Element T, std::invocable<void*> Fill>
std::vector<T> host_vector(const TensorImpl& x, Index count, const CallSite& site, Fill fill) {
  // The elements of a std::vector<bool> have no address.
  using Stored = std::conditional_t<std::same_as<T, bool>, unsigned char, T>;
  std::vector<Stored> values;
  try {
    values = std::vector<Stored>(to_size(count), zeroed<Stored>());
  } catch (const std::bad_alloc&) {
    fail_on(x.rank().index(), site, "typeshard: out of memory for the whole tensor; read it piece by piece",
            join({count, " elements"}));
  }
  fill(values.data());
  if constexpr (std::same_as<T, bool>) {
    return std::vector<bool>(values.begin(), values.end());
  } else {
    return values;
  }
}

template <Element T>
[[gnu::noinline]] std::vector<T> whole_vector(const Array& x, Combine combine, const CallSite& site) {
  const TensorImpl& node = usable_strided(x, site);
  return host_vector<T>(node, whole_box(node.layout).count, site,
                        [&](void* host) { gather_whole(x, host, combine, site); });
}

template <Element T>
[[gnu::noinline]] T only_element(const Array& x, Combine combine, const CallSite& site) {
  const TensorImpl& node = usable_strided(x, site);
  require(op::item::rule(node.layout), node.mesh, site);
  T value = zeroed<T>();
  gather_whole(x, &value, combine, site);
  return value;
}

}  // namespace detail

/// A redistribution that has been started. Dropping it waits for it.
template <detail::AnyTensor X>
class Pending {
 public:
  Pending() = default;
  explicit Pending(detail::AsyncWork&& work) : work_(std::move(work)) {}

  /// The result, once.
  X wait(detail::SourceLocation where = {}) {
    const detail::CallSite site{"wait()", where};
    const detail::Traced traced = detail::operation_span(site);
    return X(work_.wait(site));
  }

 private:
  detail::AsyncWork work_;
};

/// The same value in other placements: one for each axis; `<Axis, Placement>`; or some as `On<Axis, Placement>`,
/// which leaves the other axes as they are. Collective. Without Partial, each rank receives exactly the elements
/// that it needs and does not hold.
template <class... P, detail::AnyTensor X>
auto redistribute(const X& x, detail::SourceLocation where = {}) {
  using Inferred = detail::Infer<op::redistribute<P...>, X>;
  using M = typename detail::Traits<X>::mesh;
  if constexpr (Inferred::ok) {
    constexpr detail::Combine combine = detail::combine_for<X>();
    return typename detail::Build<typename X::element_type, M, Inferred>::type(
        detail::redistributed(x, detail::packed<Inferred>, combine, where));
  } else {
    detail::Reason<Inferred>::raise();
    return detail::RefusedTensor<typename X::element_type, M>();
  }
}

/// The same value on another view of the launch's ranks; axes that are not named are replicated. Collective over
/// x's mesh, with no traffic where the pieces coincide. To join into a larger mesh, the copies of x's mesh must hold
/// the same tensor.
template <class... P, detail::AnyTensor X, detail::AnyMesh M>
auto redistribute(const X& x, const M& mesh, detail::SourceLocation where = {}) {
  using Inferred = detail::Infer<op::redistribute<P...>, M, X>;
  if constexpr (Inferred::ok) {
    return typename detail::Build<typename X::element_type, M, Inferred>::type(
        detail::move_now(array_of(x), &device_mesh_of(mesh), detail::packed<Inferred>, detail::combine_for<X>(),
                         {"redistribute", where}));
  } else {
    detail::Reason<Inferred>::raise();
    return detail::RefusedTensor<typename X::element_type, M>();
  }
}

/// Starts `redistribute<P...>(x)`, which goes on while this rank computes. Collectives finish in the order started.
/// `x.mutable_local()` waits for it; memory that x borrows must not be written until then.
template <class... P, detail::AnyTensor X>
auto start_redistribute(const X& x, detail::SourceLocation where = {}) {
  using Inferred = detail::Infer<op::redistribute<P...>, X>;
  using M = typename detail::Traits<X>::mesh;
  if constexpr (Inferred::ok) {
    const detail::Traced traced = detail::operation_span({"start_redistribute", where});
    return Pending<typename detail::Build<typename X::element_type, M, Inferred>::type>(
        detail::start_move(array_of(x), nullptr, detail::packed<Inferred>, detail::combine_for<X>(),
                           detail::Overlap::with_compute, {"start_redistribute", where}));
  } else {
    detail::Reason<Inferred>::raise();
    return Pending<detail::RefusedTensor<typename X::element_type, M>>();
  }
}

/// Writes the value of `x` into `out`, in out's placements. Collective. The two may borrow overlapping memory.
template <detail::AnyTensor Out, detail::AnyTensor X>
auto redistribute_into(const Out& out, const X& x, detail::SourceLocation where = {}) {
  detail::Reason<detail::Infer<op::redistribute_into, Out, X>>::raise();
  detail::move_into(array_of(out), array_of(x), detail::combine_for<X>(), {"redistribute_into", where});
}

/// The whole value, row-major, on every rank. Collective.
template <detail::AnyTensor X>
std::vector<typename X::element_type> to_vector(const X& x, detail::SourceLocation where = {}) {
  constexpr detail::Combine combine = detail::combine_for<X>();
  return detail::whole_vector<typename X::element_type>(array_of(x), combine, {"to_vector", where});
}

/// The value of a tensor of one element, in any placements, on every rank. Collective.
template <detail::AnyTensor X>
auto item(const X& x, detail::SourceLocation where = {}) {
  detail::Reason<detail::Infer<op::item, X>>::raise();
  return detail::only_element<typename X::element_type>(array_of(x), detail::combine_for<X>(), {"item", where});
}

}  // namespace typeshard
