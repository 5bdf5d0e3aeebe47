// Asks an operation's rule about its arguments' types, and turns a refusal into one compile error.
#pragma once

#include <cstddef>
#include <type_traits>
#include <utility>

#include "typeshard/sharding/errors.hpp"
#include "typeshard/sharding/rules.hpp"
#include "typeshard/tensor/traits.hpp"

namespace typeshard {
namespace detail {

// These exist to be printed by the compiler.
namespace fact {

template <Label L, Index Value, class M>
struct Of;

// clang-format off
#define TYPESHARD_FACT(label, parameter, ...) \
  template <parameter> struct label; \
  template <Index Value, class M> struct Of<Label::label, Value, M> { using type = label<__VA_ARGS__>; };
// clang-format on
TYPESHARD_FACT(axis, class, typename MeshTraits<M>::template axis<Value>)
TYPESHARD_FACT(other_axis, class, typename MeshTraits<M>::template axis<Value>)
TYPESHARD_FACT(placement, class, typename Decoded<Value>::type)
TYPESHARD_FACT(other_placement, class, typename Decoded<Value>::type)
TYPESHARD_FACT(element, class, ElementOf<static_cast<DType>(Value)>)
TYPESHARD_FACT(other_element, class, ElementOf<static_cast<DType>(Value)>)
TYPESHARD_FACT(dimension, Index, Value)
TYPESHARD_FACT(dimensions, Index, Value)
TYPESHARD_FACT(extent, Index, Value)
TYPESHARD_FACT(other_extent, Index, Value)
TYPESHARD_FACT(global, Index, Value)
TYPESHARD_FACT(local, Index, Value)
TYPESHARD_FACT(given, Index, Value)
TYPESHARD_FACT(expected, Index, Value)
TYPESHARD_FACT(start, Index, Value)
#undef TYPESHARD_FACT

}  // namespace fact

// The first argument that is a mesh or a tensor. Its mesh names the axes in a refusal.
template <class... Args>
using Anchor =
    typename Nth<std::is_void_v<typename Traits<typename Nth<0, Args...>::type>::mesh> ? 1 : 0, Args...>::type;

// Whether X may meet an operand of mesh type M.
template <MeshOrAlone M, class X>
constexpr Status check_operand() {
  using Other = typename Traits<X>::mesh;
  if constexpr (Traits<X>::is_refused) {
    return already_refused;
  } else if constexpr (std::is_void_v<Other> || std::same_as<Other, M>) {
    return {};
  } else if constexpr (AnyMesh<Other> != AnyMesh<M>) {
    return rule::local_with_global;
  } else {
    return std::same_as<typename Other::device_type, typename M::device_type> ? rule::different_meshes
                                                                              : rule::different_devices;
  }
}

template <class... Args>
constexpr Status check_operands() {
  if constexpr ((Traits<Args>::is_refused || ...)) return already_refused;
  Status status;
  static_cast<void>(((status = check_operand<typename Traits<Anchor<Args...>>::mesh, Args>()).ok() && ...));
  return status;
}

// Rules take optional operands by pointer, and under UBSan g++ cannot compare a static member's address with null.
template <class T>
constexpr T copy_of(const T& value) {
  return value;
}

constexpr rules::OperandLayout as_operand(const Layout& declared) { return {&declared, unit_dims(declared)}; }
// Stands for an optional operand that is left out.
template <class T>
struct Absent;
template <class T>
constexpr rules::OperandLayout as_operand(std::type_identity<Absent<T>> /*absent*/) {
  return {};
}
template <class T>
constexpr std::type_identity<T> as_operand(std::type_identity<T> other) {
  return other;
}

// The kinds of elements that a `rule` is asked about. An operation names them as `elements`, unless it only moves
// bytes.
template <class Op>
constexpr Kinds kinds_taken_by() {
  if constexpr (requires { Op::elements; }) {
    return Op::elements;
  } else if constexpr (requires { Op::traits; }) {
    return Op::traits.is_untyped ? kinds::all : kinds::standard;
  } else {
    return kinds::standard;
  }
}

template <class First, class X>
constexpr Status check_element([[maybe_unused]] Kinds taken) {
  if constexpr (AnyTensor<X>) {
    constexpr DType type = Traits<X>::declared.dtype;
    if (!is_one_of(type, taken)) return rules::has_operation(type, taken);
    // A layout tells structs apart only by their size.
    if constexpr (!is_number(type) && AnyTensor<First>) {
      if (!std::same_as<typename Traits<First>::element, typename Traits<X>::element>) return rule::different_elements;
    }
  }
  return {};
}

// For operands that lie on one mesh, and whose structs are of one type.
template <class... Args>
constexpr Status check_operands_of(Kinds taken) {
  Status status = check_operands<Args...>();
  static_cast<void>(status.ok() && ((status = check_element<Anchor<Args...>, Args>(taken)).ok() && ...));
  return status;
}

// An operation has `infer<Args...>()`, or else a static `rule` of its arguments' layouts, in which an argument that is
// no tensor is a std::type_identity.
template <class Op, class... Args>
constexpr InferResult infer_op() {
  if constexpr (requires { Op::template infer<Args...>(); }) {
    return Op::template infer<Args...>();
  } else if constexpr (constexpr Status status = check_operands_of<Args...>(kinds_taken_by<Op>()); !status.ok()) {
    return status;
  } else {
    return Aligned(Op::rule(as_operand(copy_of(Traits<Args>::declared))...)).outcome;
  }
}

template <class Op, class... Args>
struct Infer {
  using mesh = typename Traits<Anchor<Args...>>::mesh;
  static constexpr InferResult outcome = infer_op<Op, Args...>();
  static constexpr bool ok = outcome.ok();
};

template <class N>
inline constexpr Packed packed = pack_placements(N::outcome.layout);

constexpr std::size_t count_facts(const Status& status) {
  std::size_t count = 0;
  while (count < max_facts && status.facts[count].label != Label::none) ++count;
  return count;
}

template <class Op, class M, class Source, class Facts = std::make_index_sequence<count_facts(Source::outcome.status)>>
struct Explain;

template <class Op, class M, class Source, std::size_t... N>
struct Explain<Op, M, Source, std::index_sequence<N...>> {
  using type = CompileError<
      Source::outcome.status.rule.id, Op,
      typename fact::Of<Source::outcome.status.facts[N].label, Source::outcome.status.facts[N].value, M>::type...>;
};

template <class N>
struct ReasonOf;

template <class Op, class... Args>
struct ReasonOf<Infer<Op, Args...>> : Explain<Op, typename Traits<Anchor<Args...>>::mesh, Infer<Op, Args...>> {};

// `Reason<J>::raise()` is the error, if there is one. Callers spell that call out, because each function between the
// assertion and the user's line adds lines to the message.
template <class N>
using Reason = typename ReasonOf<N>::type;

// The same where elements go to a file or to another library.
template <Element T>
using RefusalOfStructs = CompileError<is_number(dtype_of<T>) ? 0 : rule::needs_number.id, fact::element<T>>;

}  // namespace detail

/// A struct for each operation: compile errors name it, and `allowed` takes it. Its comment gives the argument types
/// that `allowed` takes after it, unless those are just the tensor operands.
namespace op {
using namespace detail;  // NOLINT(google-build-using-namespace)
}

/// Whether operation `Op`, a tag from `op`, accepts arguments of these types. Asking never fails.
/// What depends on run-time sizes is checked by the call itself.
template <class Op, class... Args>
inline constexpr bool allowed = detail::Infer<Op, std::remove_cvref_t<Args>...>::ok;

/// The message with which `Op` refuses arguments of these types; empty if it accepts them.
template <class Op, class... Args>
inline constexpr const char* refusal = detail::Infer<Op, std::remove_cvref_t<Args>...>::outcome.status.rule.text;

}  // namespace typeshard
