// Operations that rearrange elements. None communicates, and all take any kind of Partial.
#pragma once

#include <type_traits>
#include <utility>

#include "typeshard/compute/shapes.hpp"
#include "typeshard/core/fixed_array.hpp"
#include "typeshard/ops/perform.hpp"

namespace typeshard {
namespace detail {

template <int Dim, int OtherDim>
struct Definition<op::transpose<Dim, OtherDim>> : Operation<op::transpose<Dim, OtherDim>> {
  static constexpr const char* name = "transpose";
  static constexpr InferResult rule(const Layout& x) { return rules::transpose(x, Dim, OtherDim); }
  static Array run(const Invocation& call, const compute::Argument& x) {
    return compute::transpose(x.array, Dim, OtherDim, call);
  }
};

template <class... P>
struct Definition<op::reshape<P...>> {
  static constexpr const char* name = "reshape";

  template <AnyTensor X, AnyShape S>
  static constexpr InferResult infer() {
    using M = typename Traits<X>::mesh;
    const Layout& x = Traits<X>::declared;
    if (Traits<X>::is_refused) return Status{already_refused};
    if (S::is_local == AnyMesh<M>) return Status{S::is_local ? rule::local_for_global : rule::global_for_local};
    if constexpr (sizeof...(P) > 0 && AnyMesh<M>) {
      const InferResult stated = declare<M, P...>(x.dtype, declared_extents<S>, false);
      return stated.ok() ? rules::reshape_to(x, stated.layout) : stated;
    } else {
      if (sizeof...(P) > 0) return Status{rule::placement_count, {{Label::given, sizeof...(P)}, {Label::expected, 0}}};
      return rules::reshape(x, declared_extents<S>);
    }
  }

  template <AnyShape S>
  static Array run(const Invocation& call, const compute::Argument& x, const S& shape) {
    return compute::reshape(x.array, extents_of(shape), call.placements, call);
  }
};

// A reshape to the layout that a rule gives.
template <class Op>
struct ImpliedReshape : Operation<Op> {
  static Array run(const Invocation& call, const compute::Argument& x) {
    const TensorImpl& node = usable(x.array, call);
    const InferResult outcome = Definition<Op>::rule(node.layout);
    require(outcome.status, node.mesh, call);
    return compute::reshape(x.array, extents_of(outcome.layout), call.placements, call);
  }
};

template <int Dim>
struct Definition<op::unsqueeze<Dim>> : ImpliedReshape<op::unsqueeze<Dim>> {
  static constexpr const char* name = "unsqueeze";
  static constexpr InferResult rule(const Layout& x) { return rules::unsqueeze(x, Dim); }
};

template <int Dim>
struct Definition<op::squeeze<Dim>> : ImpliedReshape<op::squeeze<Dim>> {
  static constexpr const char* name = "squeeze";
  static constexpr InferResult rule(const Layout& x) { return rules::squeeze(x, Dim); }
};

template <int Dim>
struct Definition<op::slice<Dim>> : Operation<op::slice<Dim>> {
  static constexpr const char* name = "slice";
  template <AnySize Start, AnySize Length>
  static constexpr InferResult rule(const Layout& x, std::type_identity<Start> /*start*/,
                                    std::type_identity<Length> /*length*/) {
    if (const Status status = check_scope<Start, Length>(x); !status.ok()) return status;
    return rules::slice(x, Dim, max(static_size<Start>, 0), static_size<Length>, static_size<Length> != dyn);
  }
  template <AnySize Start, AnySize Length>
  static Array run(const Invocation& call, const compute::Argument& x, Start start, Length length) {
    return compute::slice(x.array, Dim, static_cast<Index>(start), static_cast<Index>(length), call);
  }
};

// Gives the first part.
template <int Dim>
struct Definition<op::split<Dim>> : Operation<op::split<Dim>> {
  static constexpr const char* name = "split";
  template <AnySize Length>
  static constexpr InferResult rule(const Layout& x, std::type_identity<Length> length) {
    return Definition<op::slice<Dim>>::rule(x, std::type_identity<Index>{}, length);
  }
  template <AnySize Length>
  static Array run(const Invocation& call, const compute::Argument& x, Length length) {
    return compute::slice(x.array, Dim, 0, static_cast<Index>(length), call);
  }
};

template <int Dim>
struct Definition<op::concat<Dim>> : Operation<op::concat<Dim>> {
  static constexpr const char* name = "concat";
  template <std::same_as<Layout>... Parts>
  static constexpr InferResult rule(const Layout& first, const Parts&... rest) {
    InferResult joined = first;
    static_cast<void>(((joined = rules::concat({&joined.layout, &rest}, Dim).outcome).ok() && ...));
    return joined;
  }
  static constexpr InferResult rule(const Layout& each, std::type_identity<compute::PartList> /*parts*/) {
    InferResult joined = rules::concat({&each}, Dim).outcome;
    if (joined.ok()) joined.layout.extent[rules::dim_in(each, Dim)] = dyn;
    return joined;
  }

  template <std::derived_from<compute::Argument>... Parts>
  static Array run(const Invocation& call, const Parts&... parts) {
    const Array* const listed[] = {&parts.array...};
    return compute::concat_all({listed, sizeof...(Parts)}, Dim, call);
  }
  static Array run(const Invocation& call, const compute::Argument& /*each*/, compute::PartList parts) {
    return compute::concat_all(parts, Dim, call);
  }
};

}  // namespace detail

/// Exchanges two dimensions, and their placements with them.
template <int Dim, int OtherDim, detail::AnyTensor X>
auto transpose(const X& x, detail::SourceLocation where = {}) {
  return detail::perform<op::transpose<Dim, OtherDim>>(where, x);
}

/// The same elements, row-major, in another shape. Refused unless every rank's piece stays what it is. The
/// placements are inferred, or stated as `P...` where they would depend on run-time sizes.
template <class... P, detail::AnyTensor X, detail::AnyShape S>
auto reshape(const X& x, const S& shape, detail::SourceLocation where = {}) {
  return detail::perform<op::reshape<P...>>(where, x, shape);
}

/// With a static 1 as dimension `Dim` of the result, so that it broadcasts there. The other dimensions keep their
/// splits.
template <int Dim, detail::AnyTensor X>
auto unsqueeze(const X& x, detail::SourceLocation where = {}) {
  return detail::perform<op::unsqueeze<Dim>>(where, x);
}

/// Without dimension `Dim`, which is an unsplit 1.
template <int Dim, detail::AnyTensor X>
auto squeeze(const X& x, detail::SourceLocation where = {}) {
  return detail::perform<op::squeeze<Dim>>(where, x);
}

/// Elements [start, start + length) of an unsplit dimension. The extent is static if `length` is a static `Global`.
template <int Dim, detail::AnyTensor X, detail::AnySize Start, detail::AnySize Length>
auto slice(const X& x, Start start, Length length, detail::SourceLocation where = {}) {
  return detail::perform<op::slice<Dim>>(where, x, start, length);
}

/// The first `length` elements of an unsplit dimension, and the rest, as a pair.
template <int Dim, detail::AnyTensor X, detail::AnySize Length>
auto split(const X& x, Length length, detail::SourceLocation where = {}) {
  using Inferred = detail::Infer<op::split<Dim>, X, Length>;
  if constexpr (Inferred::ok) {
    constexpr int dim = detail::rules::dim_in(detail::Traits<X>::declared, Dim);
    constexpr Index whole = detail::Traits<X>::declared.extent[dim];
    constexpr Index first = detail::static_size<Length>;
    constexpr Index rest = whole == dyn || first == dyn ? dyn : whole - first;
    using Rest = std::conditional_t<X::shape_type::is_local, Local<rest>, Global<rest>>;
    auto head = detail::perform<op::split<Dim>>(where, x, length);
    return std::pair(std::move(head), slice<Dim>(x, length, Rest(x.template extent<dim>() - length), where));
  } else {
    detail::Reason<Inferred>::raise();
    using Refused = detail::RefusedTensor<typename X::element_type, typename detail::Traits<X>::mesh>;
    return std::pair<Refused, Refused>();
  }
}

/// Joins two or more tensors along a dimension that none splits. The others line up as they do for `+`.
template <int Dim, detail::AnyTensor A, detail::AnyTensor B>
auto concat(const A& a, const B& b, detail::SourceLocation where = {}) {
  return detail::perform<op::concat<Dim>>(where, a, b);
}
template <int Dim, detail::AnyTensor A, detail::AnyTensor B, detail::AnyTensor C>
auto concat(const A& a, const B& b, const C& c, detail::SourceLocation where = {}) {
  return detail::perform<op::concat<Dim>>(where, a, b, c);
}
template <int Dim, detail::AnyTensor A, detail::AnyTensor B, detail::AnyTensor C, detail::AnyTensor D>
auto concat(const A& a, const B& b, const C& c, const D& d, detail::SourceLocation where = {}) {
  return detail::perform<op::concat<Dim>>(where, a, b, c, d);
}
// A pack leaves no room for the caller's location.
template <int Dim, detail::AnyTensor... X>
  requires(sizeof...(X) > 4)
auto concat(const X&... parts) {
  return detail::perform<op::concat<Dim>>(detail::SourceLocation{}, parts...);
}

/// The same for a vector, array or span of one or more tensors. The joined extent is `dyn`.
template <int Dim, class Parts>
  requires detail::AnyTensor<typename Parts::value_type>
auto concat(const Parts& parts, detail::SourceLocation where = {}) {
  if (parts.size() == 0)
    detail::fail({"concat", where}, {"concat needs at least one tensor, to know the other extents"});
  const detail::FixedArray<const detail::Array*> listed(parts.size());
  const detail::Array** next = listed.begin();
  for (const auto& part : parts) *next++ = &array_of(part);
  return detail::perform<op::concat<Dim>>(where, *parts.begin(),
                                          detail::compute::PartList{listed.begin(), static_cast<Index>(listed.size())});
}

}  // namespace typeshard
