// Judges a call of a user's operation: its placement rule, and whether its members take what they will be given.
#pragma once

#include <concepts>
#include <cstddef>
#include <type_traits>
#include <utility>

#include "typeshard/ops/perform.hpp"
#include "typeshard/ops/piece.hpp"
#include "typeshard/sharding/signature.hpp"

namespace typeshard::detail {

template <class Op>
concept HasSignature =
    std::same_as<decltype(Op::signature), const Signature> && std::is_pointer_v<decltype(&Op::signature)>;

template <class Op, class Default>
struct ResultElement {
  using type = Default;
};
template <class Op, class Default>
  requires Element<typename Op::result_type>
struct ResultElement<Op, Default> {
  using type = typename Op::result_type;
};

template <class Op, class... X>
using ResultElementOf = typename ResultElement<Op, typename Anchor<X...>::element_type>::type;

// In place of an operand's position.
inline constexpr std::size_t the_result = max_operands;

// Operand K's layout once it has been sliced to fit, or the result's.
template <HasSignature Op, std::size_t K, AnyTensor... X>
struct Fitted {
  static constexpr InferResult fit() {
    // For the reason given at `copy_of`.
    const Layout copies[] = {Traits<X>::declared...};
    const Layout* operands[max_operands] = {};
    for (std::size_t k = 0; k < sizeof...(X); ++k) operands[k] = &copies[k];
    const Aligned aligned = rules::custom(Op::signature, operands, dtype_of<ResultElementOf<Op, X...>>);
    return K == the_result ? aligned.outcome : fitted_layout(aligned.pattern, aligned.agreed, static_cast<int>(K));
  }
  static constexpr InferResult outcome = fit();
};

// The same, with no static extent along what is split.
template <class Source>
struct Resized {
  static constexpr InferResult resize() {
    Layout layout = Source::outcome.layout;
    for (int a = 0; a < layout.axes; ++a) {
      if (layout.placement[a].is_shard()) layout.extent[layout.placement[a].dim] = dyn;
    }
    return layout;
  }
  static constexpr InferResult outcome = resize();
};

template <class T, AnyShape S, Device D>
struct PiecesOf {
  using resized = PiecesOf;
  using writable = Piece<T, S, D>;
  using readable = Piece<const T, S, D>;
};

template <HasSignature Op, std::size_t K, AnyTensor... X>
struct Pieces {
  using device = typename Anchor<X...>::device_type;
  using element =
      typename Nth<K == the_result ? 0 : K + 1, ResultElementOf<Op, X...>, typename X::element_type...>::type;
  using shape = typename BuildLocalShape<Fitted<Op, K, X...>>::type;
  using writable = Piece<element, shape, device>;
  using readable = Piece<const element, shape, device>;
  using resized = PiecesOf<element, typename BuildLocalShape<Resized<Fitted<Op, K, X...>>>::type, device>;
  static constexpr bool is_whole =
      shard_axes(Fitted<Op, K, X...>::outcome.layout) == 0 && partial_axes(Fitted<Op, K, X...>::outcome.layout) == 0;
};

template <class Op>
inline constexpr bool runs_check = true;
template <class Op>
  requires requires { bool{Op::run_check}; }
inline constexpr bool runs_check<Op> = Op::run_check;

template <class Op, class Result, class... Operands>
concept TakesKernel = requires(const Op& operation) {
  operation.kernel(std::declval<typename Result::writable>(), std::declval<typename Operands::readable>()...);
};

template <class Op, class Result, class... Operands>
concept TakesBackward = requires(const Op& operation) {
  operation.backward(std::declval<typename Operands::writable>()..., std::declval<typename Result::readable>(),
                     std::declval<typename Operands::readable>()...);
};

// Whether Op has a member named `backward`, of any signature: if so, the name is ambiguous in this class. A mistake in
// its parameters is then a compile error, not a missing gradient.
struct NamesBackward {
  int backward;
};
template <class Op>
struct AlsoNamesBackward : Op, NamesBackward {};

template <class Op, class Result, class... Operands>
constexpr bool has_backward() {
  if constexpr (std::is_final_v<Op>) {
    return requires { &Op::backward; } || TakesBackward<Op, Result, Operands...>;
  } else {
    return !requires { &AlsoNamesBackward<Op>::backward; };
  }
}

template <class Op, class... X, std::size_t... K>
constexpr Status check_members(std::index_sequence<K...> /*positions*/) {
  using Result = Pieces<Op, the_result, X...>;
  constexpr Index count = sizeof...(X);
  // A dry run calls neither.
  if constexpr (holds_data<typename Result::device>) {
    if (!TakesKernel<Op, Result, Pieces<Op, K, X...>...>) return {rule::custom_kernel, {{Label::expected, count + 1}}};
    if constexpr (has_backward<Op, Result, Pieces<Op, K, X...>...>()) {
      if (!TakesBackward<Op, Result, Pieces<Op, K, X...>...> || !std::is_copy_constructible_v<Op>) {
        return {rule::custom_backward, {{Label::expected, 2 * count + 1}}};
      }
    }
  }
  return {};
}

template <class Op>
struct Definition<op::custom<Op>> {
  template <AnyTensor... X>
  static constexpr InferResult infer() {
    if constexpr (constexpr Status status = check_operands<X...>(); !status.ok()) {
      return status;
    } else if constexpr (!HasSignature<Op>) {
      return Status{rule::no_signature};
    } else {
      return Fitted<Op, the_result, X...>::outcome;
    }
  }
};

// A call is judged by the members too, where `allowed` asks only the signature.
template <class Op, AnyTensor... X>
struct CustomJudgement {
  static constexpr InferResult infer() {
    using ByRule = Infer<op::custom<Op>, X...>;
    if constexpr (ByRule::ok) {
      const Status members = check_members<Op, X...>(std::index_sequence_for<X...>{});
      if (!members.ok()) return members;
    }
    return ByRule::outcome;
  }
  static constexpr InferResult outcome = infer();
};

}  // namespace typeshard::detail
