// What the forms of a user's operation share: its placement rule, its digest, and the checks of its members.
#pragma once

#include <concepts>
#include <cstddef>
#include <tuple>
#include <type_traits>
#include <utility>

#include "typeshard/ops/op.hpp"
#include "typeshard/sharding/signature.hpp"

namespace typeshard {
namespace detail {

template <class Op>
concept HasSignature =
    std::same_as<decltype(Op::signature), const Signature> && std::is_pointer_v<decltype(&Op::signature)>;

template <class Op>
inline constexpr bool runs_check = true;
template <class Op>
  requires requires { bool{Op::run_check}; }
inline constexpr bool runs_check<Op> = Op::run_check;

// Whether Op has a member of such a name, of any signature: if so, the name is ambiguous in this class. A mistake in
// its parameters is then a compile error, not a missing gradient.
struct MemberNames {
  int kernel, backward;
};
template <class Op>
struct WithMemberNames : Op, MemberNames {};
template <class Op>
concept NamesKernel =
    requires { &Op::kernel; } || (!std::is_final_v<Op> && !requires { &WithMemberNames<Op>::kernel; });
template <class Op>
concept NamesBackward =
    requires { &Op::backward; } || (!std::is_final_v<Op> && !requires { &WithMemberNames<Op>::backward; });

template <class Op>
inline constexpr int result_count = 1;
template <HasSignature Op>
inline constexpr int result_count<Op> = static_cast<int>(min(rules::count_results(Op::signature), max_results));

// The element type that Op states for result R, or void.
template <class Stated, std::size_t R>
struct StatedElement {
  using type = std::conditional_t<Element<Stated>, Stated, void>;
};
template <class... Stated, std::size_t R>
struct StatedElement<std::tuple<Stated...>, R> : StatedElement<typename Nth<R, Stated..., void, void, void>::type, R> {
};
template <class Op, std::size_t R>
using StatedElementOf = typename StatedElement<typename StatedResult<Op>::type, R>::type;
template <class Op, std::size_t R, class First>
using ResultElementOf = std::conditional_t<std::is_void_v<StatedElementOf<Op, R>>, First, StatedElementOf<Op, R>>;

template <HasSignature Op>
constexpr Aligned custom_rule(int result, const Layout* const (&operands)[max_operands]) {
  using First = StatedElementOf<Op, 0>;
  if (rules::count_results(Op::signature) > max_results) return Status{rule::bad_signature};
  return rules::custom(Op::signature, operands, result,
                       std::is_void_v<First> ? operands[0]->dtype : dtype_or_any<First>);
}

// The layout of result K - `max_operands`, or of operand K once it has been sliced to fit.
template <HasSignature Op, std::size_t K, AnyTensor... X>
struct Fitted {
  static constexpr InferResult fit() {
    // For the reason given at `copy_of`.
    const Layout copies[] = {Traits<X>::declared...};
    const Layout* operands[max_operands] = {};
    for (std::size_t k = 0; k < sizeof...(X); ++k) operands[k] = &copies[k];
    constexpr int k = K;
    const Aligned aligned = custom_rule<Op>(k < max_operands ? 0 : k - max_operands, operands);
    return k < max_operands ? fitted_layout(aligned.pattern, aligned.agreed, k) : aligned.outcome;
  }
  static constexpr InferResult outcome = fit();
};

// The base of the two adapters through which the driver runs a user's operation. It refers to the user's struct, and
// owns a copy of that once the tape has copied it.
template <class Op, int Operands>
class UserOp {
 public:
  static constexpr const char* name = [] {
    if constexpr (requires {
                    { Op::name } -> std::same_as<const char* const&>;
                    std::integral_constant<char, Op::name[0]>{};
                  }) {
      return Op::name;
    } else {
      return "apply_op";
    }
  }();
  static constexpr OpTraits traits{.partial_gradient = PartialGradient::reduced};

  explicit UserOp(const Op& op) : op_(&op) {}
  UserOp(const UserOp& other) : owner_(Boxed<Op>::copy(other.op_, op_)) {}
  UserOp& operator=(const UserOp&) = delete;

  static Aligned rule_of_result(int result, const rules::OperandLayout* operands) {
    const Layout* layouts[max_operands] = {};
    for (int k = 0; k < Operands; ++k) layouts[k] = operands[k];
    return custom_rule<Op>(result, layouts);
  }
  Digest digest(const OpCall& /*call*/) const {
    if constexpr (runs_check<Op>) return mix(digest_of_name<Op>, digest_of_members(user()));
    return digest_of_name<Op>;
  }

 protected:
  static constexpr bool can_hold_pointer = alignof(Op) >= alignof(void*);

  static const Op& user(const void* op) { return *static_cast<const Op*>(op); }
  const Op& user() const { return user(op_); }

  // The kernel may have read anything else, through a pointer for instance.
  static void compare_replicas(const TensorImpl& y, const CallSite& site) {
    if (y.rank().checks()) verify_replicas(y, site);
    OpScope* scope = OpScope::of_user(y.rank());
    if (runs_check<Op> && scope != nullptr && y.rank().queue().is_host() && scope->wants_data(y.layout))
      scope->add_data(y);
  }

 private:
  const void* op_ = nullptr;
  Ref<Erased> owner_;
};

}  // namespace detail

namespace op {

/// `apply_op` of a user's operation.
template <class Operation>
struct custom {
  template <AnyTensor... X>
  static constexpr InferResult infer() {
    if constexpr (constexpr Status status = check_operands<X...>(); !status.ok()) {
      return status;
    } else if constexpr (!HasSignature<Operation>) {
      return Status{rule::no_signature};
    } else {
      return first_refusal<X...>(std::make_index_sequence<result_count<Operation>>{});
    }
  }

 private:
  template <AnyTensor... X, std::size_t... R>
  static constexpr InferResult first_refusal(std::index_sequence<R...> /*results*/) {
    for (const InferResult& result : {Fitted<Operation, max_operands + R, X...>::outcome...}) {
      if (!result.ok()) return result;
      // A Context computes on real numbers, where a kernel gets the memory.
      const DType types[] = {result.layout.dtype, dtype_or_any<typename Traits<X>::element>...};
      for (const DType type : types) {
        if (!NamesKernel<Operation> && !is_one_of(type, kinds::ordered))
          return rules::has_operation(type, kinds::ordered);
      }
    }
    return Fitted<Operation, max_operands, X...>::outcome;
  }
};

}  // namespace op
}  // namespace typeshard
