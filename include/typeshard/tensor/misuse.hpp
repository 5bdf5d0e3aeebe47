// Overloads that catch likely misspellings of the calls that make meshes and tensors, only to say how those are
// spelled.
#pragma once

#include <concepts>
#include <type_traits>

#include "typeshard/tensor/launch.hpp"
#include "typeshard/tensor/tensor.hpp"

namespace typeshard {
namespace detail {

// Arguments reach these by a conversion, so that any other overload, a user's too, is the better match.
struct Anything {
  template <class T>
  Anything(const T& /*argument*/) {}
};

struct NotAShape {
  template <class... T>
    requires(!(AnyShape<T> || ...))
  NotAShape(const T&... /*sizes*/) {}
};

// Tensors arrive as their base class, to leave a user's overload the better match, so their mesh is not known.
using AnyRank = Alone<Cpu>;

// `Given` is shown in the error. It must depend on the caller's template parameters, which delays that until a call.
template <const Rule& Broken, MeshOrAlone M, class... Given>
auto misused() {
  CompileError<Broken.id, M, Given...>::raise();
  return RefusedTensor<float, M>();
}

// A generic function is not asked, since that would compile it, and lengthen the trace of any error inside it.
template <class F, class M>
concept TakesNoMesh = (std::is_function_v<F> || requires { &F::operator(); }) && !std::invocable<F&, M&>;

// A view or a container of a type that no tensor has.
template <class Data>
concept OtherElements = requires(const Data& data) { data.data(); } && !Element<typename Data::value_type>;

template <class M, class F>
concept CannotLaunch = !MeshTraits<M>::status.ok() || TakesNoMesh<std::remove_reference_t<F>, M>;

template <AnyMesh M>
using LaunchRefusal =
    std::conditional_t<MeshTraits<M>::status.ok(), CompileError<rule::launch_function.id, op::launch, M>,
                       CompileError<already_refused.id, decltype(sizeof(M))>>;

}  // namespace detail

template <detail::AnyMesh M, class F>
  requires detail::CannotLaunch<M, F>
auto launch(F&& /*function*/, const LaunchOptions& /*options*/ = {}, detail::SourceLocation /*where*/ = {}) {
  detail::LaunchRefusal<M>::raise();
}

template <detail::AnyMesh M, class F>
  requires detail::CannotLaunch<M, F>
auto launch(const detail::Sizes& /*sizes*/, F&& /*function*/, const LaunchOptions& /*options*/ = {},
            detail::SourceLocation /*where*/ = {}) {
  detail::LaunchRefusal<M>::raise();
}

template <class First, class... Rest>
  requires(!detail::AnyMesh<First> && detail::AnyAxis<First>)
auto launch(detail::NotAShape /*sizes_or_function*/, const auto&... /*rest*/) {
  detail::CompileError<detail::rule::launch_mesh.id, op::launch, First, Rest...>::raise();
}

template <class T = void, class... P, detail::AnyMesh M>
  requires(!Element<T>)
auto zeros(const M& /*mesh*/, const detail::AnyShape auto& /*shape*/) {
  return detail::misused<detail::rule::element_first, M, T>();
}

template <class... P, detail::AnyMesh M>
auto distribute(const M& /*mesh*/, detail::Anything /*whole*/) {
  return detail::misused<detail::rule::needs_view, M>();
}

template <class... P, detail::AnyMesh M, detail::OtherElements Data>
auto distribute(const M& /*mesh*/, const Data& /*whole*/) {
  return detail::misused<detail::rule::data_element, M, Data>();
}

template <class... P>
auto redistribute(const detail::base::Handle& /*x*/, detail::AnyPlacement auto /*first*/, const P&... /*others*/) {
  return detail::misused<detail::rule::placement_argument, detail::AnyRank, P...>();
}

template <template <class> class Unfinished, class... Rest>
auto redistribute(const detail::base::Handle& /*x*/) {
  return detail::misused<detail::rule::placement_argument, detail::AnyRank, Rest...>();
}

template <class First, template <class> class Unfinished, class... Rest>
auto redistribute(const detail::base::Handle& /*x*/) {
  return detail::misused<detail::rule::placement_argument, detail::AnyRank, First>();
}

// clang-format off
#define TYPESHARD_NEEDS_SHAPE(name) \
  template <class... P, detail::AnyMesh M> \
  auto name(const M&, detail::NotAShape, const auto&...) { return detail::misused<detail::rule::needs_shape, M>(); }
#define TYPESHARD_NEEDS_VIEW(name) \
  template <class... P, detail::AnyMesh M, detail::AnyShape S> \
  auto name(const M&, const S&, detail::Anything) { return detail::misused<detail::rule::needs_view, M>(); }
#define TYPESHARD_NEEDS_ELEMENT(name) \
  template <class... P, detail::AnyMesh M, detail::AnyShape S, detail::OtherElements Data> \
  auto name(const M&, const S&, const Data&) { return detail::misused<detail::rule::data_element, M, Data>(); }
// clang-format on
TYPESHARD_NEEDS_ELEMENT(distribute)
TYPESHARD_NEEDS_ELEMENT(from_local)
TYPESHARD_NEEDS_ELEMENT(borrow)
TYPESHARD_NEEDS_SHAPE(zeros)
TYPESHARD_NEEDS_SHAPE(tabulate)
TYPESHARD_NEEDS_SHAPE(from_local)
TYPESHARD_NEEDS_SHAPE(borrow)
TYPESHARD_NEEDS_VIEW(from_local)
TYPESHARD_NEEDS_VIEW(borrow)
#undef TYPESHARD_NEEDS_SHAPE
#undef TYPESHARD_NEEDS_VIEW
#undef TYPESHARD_NEEDS_ELEMENT

}  // namespace typeshard
