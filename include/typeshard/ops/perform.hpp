// The one path of every typed operation: infer the types, run on the untyped arrays, and give the result its type.
#pragma once

#include <concepts>
#include <type_traits>

#include "typeshard/compute/operands.hpp"
#include "typeshard/tensor/local_tensor.hpp"

namespace typeshard::detail {

// A tensor argument with no more of its type than the kernels need, so that `run` is shared by all shapes.
template <Device D, Element T>
struct Typed : compute::Argument {};

template <class A>
struct Passed {
  using kind = Passed;
  using parameter = A;
  static A as_argument(const A& argument) { return argument; }
};

template <Device D, Element T, Mask Units>
struct PassedTensor {
  using parameter = base::Handle;
  static Typed<D, T> as_argument(const base::Handle& x) { return {{array_of(x), Units}}; }
};

template <AnyTensor X>
struct Passed<X> {
  using kind = PassedTensor<typename X::device_type, typename X::element_type, unit_dims(Traits<X>::declared)>;
};

// Rules take optional operands by pointer, and under UBSan g++ cannot compare a static member's address with null.
template <class T>
constexpr T copy_of(const T& value) {
  return value;
}

// The base of a Definition with a `name`; a `rule` of its arguments' layouts, where an argument that is no tensor
// is a std::type_identity; and a `run(call, arguments...)`.
template <class Op>
struct Operation {
  template <class... Args>
  static constexpr InferResult infer() {
    if constexpr (constexpr Status status = check_operands<Args...>(); !status.ok()) {
      return status;
    } else {
      return Definition<Op>::rule(copy_of(Traits<Args>::declared)...);
    }
  }
};

// What `run` is told besides the arguments: the call, and the placements of its result's type.
struct Invocation : CallSite {
  Packed placements;
};

constexpr rules::Broadcast broadcasting(const Layout& declared) { return {declared, unit_dims(declared)}; }

// Sizes that are arguments of an operation on x may be plain integers, or extents of x's own kind.
template <AnySize... Sizes>
constexpr Status check_scope(const Layout& x) {
  if (x.axes > 0) return (LocalExtent<Sizes> || ...) ? Status{rule::local_for_global} : Status{};
  return (GlobalExtent<Sizes> || ...) ? Status{rule::global_for_local} : Status{};
}

// An operand of the call, which leads to its rank.
inline const Array& first_array(const base::Handle& x, const auto&... /*rest*/) { return array_of(x); }
template <class First>
  requires(!std::derived_from<First, base::Handle>)
const Array& first_array(const First& /*scalar*/, const auto&... rest) {
  return first_array(rest...);
}

template <class Op, class... Kinds>
[[gnu::noinline]] Released invoke(SourceLocation where, Packed placements,
                                  const typename Kinds::parameter&... arguments) {
  const Invocation call{{Definition<Op>::name, where}, placements};
  Traced traced = operation_span(call);
  constexpr Digest name = mix_text(0, Definition<Op>::name);
  const OpScope scope(described(first_array(arguments...), call).rank(), call, name);
  TensorImpl* result = finished(scope, Definition<Op>::run(call, Kinds::as_argument(arguments)...), call).release();
  trace_result(traced, result);
  return Released{result};
}

// The result has element type `Preferred`, or else the first tensor's, unless the rule gives another DType.
template <class Op, class Preferred, class... Args>
auto perform(SourceLocation where, const Args&... arguments) {
  using Inferred = Infer<Op, Args...>;
  using First = Traits<Anchor<Args...>>;
  using Default = std::conditional_t<std::is_void_v<Preferred>, typename First::element, Preferred>;
  if constexpr (Inferred::ok) {
    using Result =
        typename Build<ElementLike<Inferred::outcome.layout.dtype, Default>, typename First::mesh, Inferred>::type;
    return Result(invoke<Op, typename Passed<Args>::kind...>(where, packed<Inferred>, arguments...));
  } else {
    Reason<Inferred>::raise();
    return RefusedTensor<Default, typename First::mesh>();
  }
}

}  // namespace typeshard::detail
