// Users' own operations: a kernel over local views, and a placement rule that is checked like ours.
#pragma once

#include <concepts>
#include <cstddef>
#include <type_traits>
#include <utility>

#include "typeshard/autograd/engine.hpp"
#include "typeshard/ops/perform.hpp"
#include "typeshard/plan/signature.hpp"

namespace typeshard {

/// A view of this rank's piece of an operand or of the result, which also knows where it lies in the whole.
template <class T, detail::AnyShape S, detail::Device D>
class Piece : public View<T, S, D> {
 public:
  explicit Piece(const detail::Node& node)
      : View<T, S, D>(node.as<T>(), S(node.box.extent, detail::Unchecked{})), node_(&node) {}

  /// The global index of the piece's first element along dimension `Dim`; a negative `Dim` counts from the last.
  template <int Dim>
    requires(Dim >= -S::dims && Dim < S::dims)
  Index offset() const {
    return node_->box.offset[Dim < 0 ? Dim + S::dims : Dim];
  }

  /// The whole tensor's extent.
  template <int Dim>
    requires(Dim >= -S::dims && Dim < S::dims)
  Global<dyn> global_extent() const {
    return Global<dyn>{node_->layout.extent[Dim < 0 ? Dim + S::dims : Dim]};
  }

 private:
  friend const detail::Node& node_of(const Piece& piece) { return *piece.node_; }

  const detail::Node* node_;
};

namespace detail {

template <class Op>
concept UserOperation = std::same_as<decltype(Op::signature), const Signature>;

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

template <UserOperation Op>
struct Definition<op::custom<Op>> {
  // `copies` are those of the operands' layouts, for the reason given at `copy_of`.
  template <AnyTensor... X>
  static constexpr Aligned align_types(const Layout (&copies)[sizeof...(X)]) {
    const Layout* operands[max_operands] = {};
    for (std::size_t k = 0; k < sizeof...(X); ++k) operands[k] = &copies[k];
    return rules::custom(Op::signature, operands, dtype_of<ResultElementOf<Op, X...>>);
  }

  template <AnyTensor... X>
  static constexpr Outcome judge() {
    const Verdict verdict = check_operands<X...>();
    const Layout copies[] = {Traits<X>::declared...};
    return verdict.ok() ? align_types<X...>(copies).outcome : verdict;
  }
};

// Operand K's layout once it has been sliced to fit.
template <class Op, int K, class... X>
struct Fitted {
  static constexpr Outcome fit() {
    const Layout copies[] = {Traits<X>::declared...};
    const Aligned aligned = Definition<op::custom<Op>>::template align_types<X...>(copies);
    return fitted_layout(aligned.pattern, aligned.agreed, K);
  }
  static constexpr Outcome outcome = fit();
};

struct CustomCall {
  Array operand[max_operands];
  Array result;
};

[[gnu::noinline]] inline CustomCall fit_custom(const Signature& signature, const Array* const (&operands)[max_operands],
                                               DType result, const Site& site) {
  const Arrangement& mesh = enter({operands[0], operands[1], operands[2], operands[3]}, site);
  const Layout* layouts[max_operands] = {};
  for (int k = 0; k < max_operands && operands[k] != nullptr; ++k) layouts[k] = &(*operands[k])->layout;
  const Aligned aligned = rules::custom(signature, layouts, result);
  const compute::Accepted accepted(aligned, mesh, site);
  CustomCall call;
  for (int k = 0; k < aligned.pattern.count; ++k) call.operand[k] = accepted.operand(k, *operands[k]);
  call.result = accepted.result();
  fill_identity(*call.result, Reduction::sum);
  return call;
}

template <Element T, class Judged, Device D>
struct PieceTypes {
  using device = D;
  using writable = Piece<T, typename BuildLocalShape<Judged>::type, D>;
  using readable = Piece<const T, typename BuildLocalShape<Judged>::type, D>;
};

// Whether Op has a member named `backward`, of any signature: if so, the name is ambiguous in this class. A mistake in
// its parameters is then a compile error, not a missing gradient.
struct NamesBackward {
  int backward;
};
template <class Op>
struct AlsoNamesBackward : Op, NamesBackward {};

template <class Op, class... Pieces>
constexpr bool has_backward() {
  if constexpr (std::is_final_v<Op>) {
    return requires(const Op& operation, Pieces... pieces) { operation.backward(pieces...); };
  } else {
    return !requires { &AlsoNamesBackward<Op>::backward; };
  }
}

template <class Op, class Result, class... Operands>
struct CustomGradient {
  Op operation;

  template <std::size_t... K>
  void run(Backward& pass, std::index_sequence<K...> /*positions*/) const {
    const Array g = pass.whole_gradient();
    const Array saved[] = {pass.saved(K)...};
    const Array out[] = {pass.blank(K)...};
    for (const Array& gradient : out) fill_identity(*gradient, Reduction::sum);
    if constexpr (holds_data<typename Result::device>) {
      operation.backward(typename Operands::writable(*out[K])..., typename Result::readable(*g),
                         typename Operands::readable(*saved[K])...);
    }
    (pass.give(K, out[K]), ...);
  }

  static constexpr bool exists =
      has_backward<Op, typename Operands::writable..., typename Result::readable, typename Operands::readable...>();

  void operator()(Backward& pass) const { run(pass, std::index_sequence_for<Operands...>{}); }
};

[[noreturn]] TYPESHARD_COLD inline void lack_gradient(Backward& pass) {
  fail_on(pass.whole_gradient()->rank().index(), pass.site(),
          "typeshard: the operation has no gradient; give it a member backward(gradients..., result_gradient, "
          "operands...), or detach its operands",
          "");
}

template <class Op, std::size_t... K, class... X>
auto perform_custom(const Op& operation, Where where, std::index_sequence<K...> /*positions*/, const X&... operands) {
  using Judged = Judgement<op::custom<Op>, X...>;
  using T = ResultElementOf<Op, X...>;
  using M = typename Traits<Anchor<X...>>::mesh;
  using D = typename M::device_type;
  if constexpr (Judged::ok) {
    const Traced traced = operation_span({"apply_op", where});
    CustomCall call = fit_custom(Op::signature, {&array_of(operands)...}, dtype_of<T>, {"apply_op", where});
    if constexpr (holds_data<D>) {
      operation.kernel(Piece<T, typename BuildLocalShape<Judged>::type, D>(*call.result),
                       Piece<const typename X::element_type, typename BuildLocalShape<Fitted<Op, K, X...>>::type, D>(
                           *call.operand[K])...);
    }
    if (call.result->rank().checks()) verify_replicas(*call.result, {"apply_op", where});
    if ((is_tracked(array_of(operands)) || ...)) {
      using Gradient =
          CustomGradient<Op, PieceTypes<T, Judged, D>, PieceTypes<typename X::element_type, Fitted<Op, K, X...>, D>...>;
      Tape& tape = *recorder(call.result->mesh);
      if constexpr (Gradient::exists) {
        (autograd::bridge<D, typename X::element_type, T>(array_of(operands)), ...);
        tape.record(call.result, {Use{&array_of(operands), always, call.operand[K].get()}...}, Gradient{operation},
                    {"apply_op", where});
      } else {
        tape.record(call.result, {Use{&array_of(operands)}...}, &lack_gradient, {"apply_op", where});
      }
    }
    return typename Build<T, M, Judged>::type(std::move(call.result));
  } else {
    Reason<Judged>::raise();
    return RefusedTensor<T, M>();
  }
}

}  // namespace detail

/// Runs a user's operation on one to four tensors. `Op` has a `static constexpr Signature signature`, and a
/// `kernel(result, operands...)` over `Piece`s, which every rank calls once, even with empty ones. The result starts
/// as zeros, of `Op::result_type` if there is one and else of the first operand's element type. No communication.
/// For gradients it has `backward(gradients..., result_gradient, operands...)`, which writes one piece for each
/// operand, starting from zeros, as if the pieces were whole tensors. A copy of `operation` is kept until then.
template <detail::UserOperation Op, detail::AnyTensor A>
auto apply_op(const Op& operation, const A& a, detail::Where where = detail::Where::here()) {
  return detail::perform_custom(operation, where, std::make_index_sequence<1>{}, a);
}
template <detail::UserOperation Op, detail::AnyTensor A, detail::AnyTensor B>
auto apply_op(const Op& operation, const A& a, const B& b, detail::Where where = detail::Where::here()) {
  return detail::perform_custom(operation, where, std::make_index_sequence<2>{}, a, b);
}
template <detail::UserOperation Op, detail::AnyTensor A, detail::AnyTensor B, detail::AnyTensor C>
auto apply_op(const Op& operation, const A& a, const B& b, const C& c, detail::Where where = detail::Where::here()) {
  return detail::perform_custom(operation, where, std::make_index_sequence<3>{}, a, b, c);
}
template <detail::UserOperation Op, detail::AnyTensor A, detail::AnyTensor B, detail::AnyTensor C, detail::AnyTensor D>
auto apply_op(const Op& operation, const A& a, const B& b, const C& c, const D& d,
              detail::Where where = detail::Where::here()) {
  return detail::perform_custom(operation, where, std::make_index_sequence<4>{}, a, b, c, d);
}

}  // namespace typeshard
