// Runs users' own operations: a kernel over each rank's pieces, and another for its gradient.
#pragma once

#include <cstddef>
#include <utility>

#include "typeshard/autograd/engine.hpp"
#include "typeshard/ops/custom_rule.hpp"
#include "typeshard/ops/member_digest.hpp"
#include "typeshard/ops/signature_check.hpp"

namespace typeshard {
namespace detail {

// The signature's labels for each operand's dimensions, and last the result's.
struct Labels {
  int of[max_operands + 1][max_dims] = {};
};

struct CustomCall {
  Array operand[max_operands];
  Array result;
  Labels labels;
};

[[gnu::noinline]] inline CustomCall fit_custom(const Signature& signature, const Array* const (&operands)[max_operands],
                                               DType result, const CallSite& site) {
  const DeviceMesh& mesh = enter({operands[0], operands[1], operands[2], operands[3]}, site);
  const Layout* layouts[max_operands] = {};
  for (int k = 0; k < max_operands && operands[k] != nullptr; ++k) layouts[k] = &(*operands[k])->layout;
  const Aligned aligned = rules::custom(signature, layouts, result);
  const compute::Accepted accepted(aligned, mesh, site);
  CustomCall call;
  for (int k = 0; k < aligned.pattern.count; ++k) {
    call.operand[k] = accepted.operand(k, *operands[k]);
    __builtin_memcpy(call.labels.of[k], aligned.pattern.operand[k].label, sizeof call.labels.of[k]);
  }
  __builtin_memcpy(call.labels.of[the_result], aligned.pattern.label, sizeof call.labels.of[the_result]);
  call.result = accepted.result();
  fill_identity(*call.result, Reduction::sum);
  return call;
}

// Calls a user's members on arrays, which are listed in the order of their parameters.
template <class Op, class Positions, class Result, class... Operands>
struct CustomKernels;

template <class Op, std::size_t... K, class Result, class... Operands>
struct CustomKernels<Op, std::index_sequence<K...>, Result, Operands...> {
  static constexpr std::size_t count = sizeof...(K);
  static constexpr bool can_hold_pointer = alignof(Op) >= alignof(void*);
  using Resized = CustomKernels<Op, std::index_sequence<K...>, typename Result::resized, typename Operands::resized...>;

  static void forward(const void* operation, const Array* x) {
    static_cast<const Op*>(operation)->kernel(typename Result::writable(*x[0]),
                                              typename Operands::readable(*x[1 + K])...);
  }

  static void backward(const void* operation, const Array* x) {
    static_cast<const Op*>(operation)->backward(typename Operands::writable(*x[K])...,
                                                typename Result::readable(*x[count]),
                                                typename Operands::readable(*x[count + 1 + K])...);
  }

  static void run_forward(const Op& operation, const CustomCall& call, const CallSite& site) {
    const Array x[] = {call.result, call.operand[K]...};
    if constexpr (runs_check<Op> && !(Operands::is_whole && ...)) {
      KernelCall test{forward,   &operation,
                      false,     can_hold_pointer,
                      false,     1,
                      1 + count, {{x[0].get(), call.labels.of[the_result]}, {x[1 + K].get(), call.labels.of[K]}...}};
      if constexpr (TakesKernel<Op, typename Result::resized, typename Operands::resized...>) {
        test.run = Resized::forward;
        test.takes_any_extent = true;
      }
      SignatureCheck::once(test, Op::signature, site);
    }
    forward(&operation, x);
  }

  static void run_backward(const Op& operation, const Array* x, const Labels& labels, const CallSite& site) {
    if constexpr (runs_check<Op> && !(Operands::is_whole && ...)) {
      KernelCall test{backward,
                      &operation,
                      false,
                      can_hold_pointer,
                      true,
                      count,
                      2 * count + 1,
                      {{x[K].get(), labels.of[K]}...,
                       {x[count].get(), labels.of[the_result]},
                       {x[count + 1 + K].get(), labels.of[K]}...}};
      if constexpr (TakesBackward<Op, typename Result::resized, typename Operands::resized...>) {
        test.run = Resized::backward;
        test.takes_any_extent = true;
      }
      SignatureCheck::once(test, Op::signature, site);
    }
    backward(&operation, x);
  }
};

template <class Op, class Result, class... Operands>
struct CustomGradient {
  Op operation;
  Labels labels;

  template <std::size_t... K>
  void run(BackwardContext& pass, std::index_sequence<K...> /*positions*/) const {
    const Array g = pass.whole_gradient();
    const Array x[] = {pass.blank(K)..., g, pass.saved(K)...};
    (fill_identity(*x[K], Reduction::sum), ...);
    if constexpr (holds_data<typename Result::device>) {
      CustomKernels<Op, std::index_sequence<K...>, Result, Operands...>::run_backward(operation, x, labels,
                                                                                      pass.site());
    }
    (pass.give(K, x[K]), ...);
  }

  void operator()(BackwardContext& pass) const { run(pass, std::index_sequence_for<Operands...>{}); }
};

// With its template arguments.
template <class Op>
constexpr Digest hash_name() {
  Digest digest = 0;
  for (const char* text = __PRETTY_FUNCTION__; *text != '\0'; ++text) digest = mix_index(digest, *text);
  return digest;
}
template <class Op>
inline constexpr Digest digest_of_name = hash_name<Op>();

[[noreturn]] TYPESHARD_COLD inline void lack_gradient(BackwardContext& pass) {
  fail_on(pass.whole_gradient()->rank().index(), pass.site(),
          "typeshard: the operation has no gradient; give it a member backward(gradients..., result_gradient, "
          "operands...), or detach its operands",
          "");
}

template <class Op, std::size_t... K, class... X>
auto perform_custom(const Op& operation, SourceLocation where, std::index_sequence<K...> /*positions*/,
                    const X&... operands) {
  using Inferred = CustomJudgement<Op, X...>;
  using T = ResultElementOf<Op, X...>;
  using M = typename Traits<Anchor<X...>>::mesh;
  using D = typename M::device_type;
  if constexpr (Inferred::outcome.ok()) {
    const CallSite site{"apply_op", where};
    const Traced traced = operation_span(site);
    OpScope scope = scope_of(first_array(operands...), site);
    scope.add_argument(digest_of_name<Op>);
    CustomCall call = fit_custom(Op::signature, {&array_of(operands)...}, dtype_of<T>, site);
    if constexpr (runs_check<Op>) check_arguments(call.result->mesh, {digest_of_members(operation)}, site);
    if constexpr (holds_data<D>) {
      CustomKernels<Op, std::index_sequence<K...>, Pieces<Op, the_result, X...>, Pieces<Op, K, X...>...>::run_forward(
          operation, call, site);
    }
    if (call.result->rank().checks()) verify_replicas(*call.result, site);
    // The kernel may have read anything else, through a pointer for instance.
    if (runs_check<Op> && call.result->rank().queue().is_host() && scope.wants_data(call.result->layout))
      scope.add_data(*call.result);
    if ((is_tracked(array_of(operands)) || ...)) {
      using Gradient = CustomGradient<Op, Pieces<Op, the_result, X...>, Pieces<Op, K, X...>...>;
      Tape& tape = *recorder(call.result->mesh);
      if constexpr (has_backward<Op, Pieces<Op, the_result, X...>, Pieces<Op, K, X...>...>()) {
        (autograd::bridge<D, typename X::element_type, T>(array_of(operands)), ...);
        tape.record(call.result, {Use{&array_of(operands), always, call.operand[K].get()}...},
                    Gradient{operation, call.labels}, site);
      } else {
        tape.record(call.result, {Use{&array_of(operands)}...}, &lack_gradient, site);
      }
    }
    return typename Build<T, M, Inferred>::type(finished(scope, std::move(call.result), site));
  } else {
    Explain<op::custom<Op>, M, Inferred>::type::raise();
    return RefusedTensor<T, M>();
  }
}

}  // namespace detail

/// Runs a user's operation on one to four tensors. `Op` has a `static constexpr Signature signature`, and a
/// `kernel(result, operands...)` over `Piece`s, which every rank calls, even with empty ones. The result starts
/// as zeros, of `Op::result_type` if there is one and else of the first operand's element type. No communication.
/// For gradients it has `backward(gradients..., result_gradient, operands...)`, which writes one piece for each
/// operand, starting from zeros, as if the pieces were whole tensors. A copy of `operation` is kept until then.
/// The first time that either meets a split or a Partial, it is also run on samples to test the signature; and
/// ranks compare the members that are numbers. `static constexpr bool run_check = false` in `Op` turns both off.
template <class Op, detail::AnyTensor A>
auto apply_op(const Op& operation, const A& a, detail::SourceLocation where = {}) {
  return detail::perform_custom(operation, where, std::make_index_sequence<1>{}, a);
}
template <class Op, detail::AnyTensor A, detail::AnyTensor B>
auto apply_op(const Op& operation, const A& a, const B& b, detail::SourceLocation where = {}) {
  return detail::perform_custom(operation, where, std::make_index_sequence<2>{}, a, b);
}
template <class Op, detail::AnyTensor A, detail::AnyTensor B, detail::AnyTensor C>
auto apply_op(const Op& operation, const A& a, const B& b, const C& c, detail::SourceLocation where = {}) {
  return detail::perform_custom(operation, where, std::make_index_sequence<3>{}, a, b, c);
}
template <class Op, detail::AnyTensor A, detail::AnyTensor B, detail::AnyTensor C, detail::AnyTensor D>
auto apply_op(const Op& operation, const A& a, const B& b, const C& c, const D& d, detail::SourceLocation where = {}) {
  return detail::perform_custom(operation, where, std::make_index_sequence<4>{}, a, b, c, d);
}

}  // namespace typeshard
