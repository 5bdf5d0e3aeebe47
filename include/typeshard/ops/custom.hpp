// Runs users' own operations: a kernel over each rank's pieces, and another for its gradient.
#pragma once

#include <cstddef>
#include <utility>

#include "typeshard/autograd/engine.hpp"
#include "typeshard/ops/custom_rule.hpp"

namespace typeshard {
namespace detail {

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
  using Judged = CustomJudgement<Op, X...>;
  using T = ResultElementOf<Op, X...>;
  using M = typename Traits<Anchor<X...>>::mesh;
  using D = typename M::device_type;
  if constexpr (Judged::outcome.ok()) {
    const Traced traced = operation_span({"apply_op", where});
    CustomCall call = fit_custom(Op::signature, {&array_of(operands)...}, dtype_of<T>, {"apply_op", where});
    if constexpr (holds_data<D>) {
      operation.kernel(typename Pieces<Op, the_result, X...>::writable(*call.result),
                       typename Pieces<Op, K, X...>::readable(*call.operand[K])...);
    }
    if (call.result->rank().checks()) verify_replicas(*call.result, {"apply_op", where});
    if ((is_tracked(array_of(operands)) || ...)) {
      using Gradient = CustomGradient<Op, Pieces<Op, the_result, X...>, Pieces<Op, K, X...>...>;
      Tape& tape = *recorder(call.result->mesh);
      if constexpr (has_backward<Op, Pieces<Op, the_result, X...>, Pieces<Op, K, X...>...>()) {
        (autograd::bridge<D, typename X::element_type, T>(array_of(operands)), ...);
        tape.record(call.result, {Use{&array_of(operands), always, call.operand[K].get()}...}, Gradient{operation},
                    {"apply_op", where});
      } else {
        tape.record(call.result, {Use{&array_of(operands)}...}, &lack_gradient, {"apply_op", where});
      }
    }
    return typename Build<T, M, Judged>::type(std::move(call.result));
  } else {
    Explain<op::custom<Op>, M, Judged>::type::raise();
    return RefusedTensor<T, M>();
  }
}

}  // namespace detail

/// Runs a user's operation on one to four tensors. `Op` has a `static constexpr Signature signature`, and a
/// `kernel(result, operands...)` over `Piece`s, which every rank calls once, even with empty ones. The result starts
/// as zeros, of `Op::result_type` if there is one and else of the first operand's element type. No communication.
/// For gradients it has `backward(gradients..., result_gradient, operands...)`, which writes one piece for each
/// operand, starting from zeros, as if the pieces were whole tensors. A copy of `operation` is kept until then.
template <class Op, detail::AnyTensor A>
auto apply_op(const Op& operation, const A& a, detail::Where where = detail::Where::here()) {
  return detail::perform_custom(operation, where, std::make_index_sequence<1>{}, a);
}
template <class Op, detail::AnyTensor A, detail::AnyTensor B>
auto apply_op(const Op& operation, const A& a, const B& b, detail::Where where = detail::Where::here()) {
  return detail::perform_custom(operation, where, std::make_index_sequence<2>{}, a, b);
}
template <class Op, detail::AnyTensor A, detail::AnyTensor B, detail::AnyTensor C>
auto apply_op(const Op& operation, const A& a, const B& b, const C& c, detail::Where where = detail::Where::here()) {
  return detail::perform_custom(operation, where, std::make_index_sequence<3>{}, a, b, c);
}
template <class Op, detail::AnyTensor A, detail::AnyTensor B, detail::AnyTensor C, detail::AnyTensor D>
auto apply_op(const Op& operation, const A& a, const B& b, const C& c, const D& d,
              detail::Where where = detail::Where::here()) {
  return detail::perform_custom(operation, where, std::make_index_sequence<4>{}, a, b, c, d);
}

}  // namespace typeshard
