// Runs users' own operations through the driver that runs ours, and checks that they keep to their signatures.
#pragma once

#include <cstddef>
#include <tuple>
#include <type_traits>
#include <utility>

#include "typeshard/ops/custom_kernel.hpp"

namespace typeshard {
namespace detail {

// A concept of its own, because nvcc 13 crashes on this requirement inside the class.
template <class Op, class... Arguments>
concept CallsBackward = requires(const Op& op) { op.backward(std::declval<Arguments>()...); };

// An operation with `forward(context, results..., operands...)`. R counts the results, and K the operands.
template <class Op, Device D, class Results, class Operands, class R, class K>
class ForwardOp;
template <class Op, Device D, class... Y, class... X, std::size_t... R, std::size_t... K>
class ForwardOp<Op, D, Types<Y...>, Types<X...>, std::index_sequence<R...>, std::index_sequence<K...>>
    : public UserOp<Op, sizeof...(K)> {
  static constexpr std::size_t results = sizeof...(R), operands = sizeof...(K);
  using Base = UserOp<Op, operands>;

  template <class... S>
  static constexpr bool takes_saved = CallsBackward<Op, const Context<D>&, Out<X>..., In<Y>..., const S&...>;

 public:
  using Base::Base;
  using result_type = std::tuple<Y...>;

  static constexpr bool is_callable = requires(const Op& op, const Context<D>& ctx) {
    requires !NamesKernel<Op>;
    op.forward(ctx, std::declval<Out<Y>>()..., std::declval<In<X>>()...);
  };

  static constexpr Status check_members() { return check_backward(static_cast<SavedValues<>*>(nullptr)); }

  auto forward(const Context<D>& ctx, Out<Y>... y, In<X>... x) const {
    ctx->is_user_op = true;
    static_cast<void>(this->user().forward(ctx, y..., x...));
    (finish_result(ctx, y, x...), ...);
    if constexpr (runs_check<Op> && holds_data<D>) {
      SignatureCheck::once(
          {run_forward, &this->user(), true, Base::can_hold_pointer, false, results, operands, {&*y..., &*x...}},
          Op::signature, ctx->site);
      // Now, while the operands are at hand.
      if (NamesBackward<Op> && ctx->call->is_recorded()) {
        SignatureCheck::once(
            {run_both, &this->user(), true, Base::can_hold_pointer, true, results, operands, {&*x..., &*y..., &*x...}},
            Op::signature, ctx->site);
      }
    }
    return SavedValues<>();
  }

  template <class... S>
    requires takes_saved<S...>
  void backward(const Context<D>& ctx, Out<X>... dx, In<Y>... dy, const S&... saved) const {
    ctx->is_user_op = true;
    this->user().backward(ctx, dx..., dy..., saved...);
    (finish_output(ctx, dx,
                   "backward used reduce_rows along a split dimension that an operand lacks, so its gradient would be "
                   "counted once for each rank; keep that dimension whole"),
     ...);
  }

 private:
  template <class User = Op>
  using SavedValues = decltype(std::declval<const User&>().forward(
      std::declval<const Context<D>&>(), std::declval<Out<Y>>()..., std::declval<In<X>>()...));

  template <class... S>
  static constexpr Status check_backward(Saved<S...>* /*saved*/) {
    if (!NamesBackward<Op> || (takes_saved<S...> && std::is_copy_constructible_v<Op>)) return {};
    return {rule::custom_saved, {{Label::expected, 1 + operands + results + sizeof...(S)}}};
  }
  static constexpr Status check_backward(const void* /*nothing*/) {
    return check_backward(static_cast<Saved<>*>(nullptr));
  }

  // Every rank must give the same outputs, even one that had nothing to write.
  template <class T>
  static void finish_output(const Context<D>& ctx, Out<T> out, const char* if_counted_again) {
    if (!out) return;
    if (!out->storage) ctx.zero(out);
    ctx.require((partial_axes(out->layout) & ctx->reduced_axes) == 0, if_counted_again);
  }
  template <class T>
  static void finish_result(const Context<D>& ctx, Out<T> y, In<X>... x) {
    finish_output(ctx, y,
                  "forward used reduce_rows along a split dimension that its signature calls Dropped::summed; write "
                  "Dropped::reduced");
    const Mask reduced = (shard_axes(x->layout) | ...) & replica_axes(y->layout);
    ctx.require((reduced & ~ctx->reduced_axes) == 0,
                "the signature says Dropped::reduced, but forward did not give the split dimension to reduce_rows");
    Base::compare_replicas(*y, ctx->site);
  }

  // These two run on the signature check's samples.
  static auto forward_on(const void* op, OpState& state, const Array* y, const Array* x) {
    state.is_user_op = true;
    return Base::user(op).forward(Context<D>(state), state.ref<Y>(y[R])..., state.ref<const X>(x[K])...);
  }
  static void run_forward(const void* op, const Array* arrays, OpState& state) {
    static_cast<void>(forward_on(op, state, arrays, arrays + results));
  }
  static void run_both(const void* op, const Array* arrays, OpState& state) {
    const Array* dy = arrays + operands;
    const Array y[] = {allocate(state.mesh, dy[R]->layout, dy[R]->box, state.site)...};
    static_cast<void>(forward_on(op, state, y, dy + results));
    backward_on(op, state, arrays, static_cast<SavedValues<>*>(nullptr));
  }
  template <class... S>
  static void backward_on(const void* op, OpState& state, const Array* arrays, Saved<S...>* /*saved*/) {
    if constexpr (takes_saved<S...>) {
      state.reduced_axes = 0;
      [&]<std::size_t... J>(std::index_sequence<J...> /*positions*/) {
        Base::user(op).backward(Context<D>(state), state.ref<X>(Floating<X> ? arrays[K] : absent_array)...,
                                state.ref<const Y>(arrays[operands + R])...,
                                restored_as<S>(state, state.saved[J].array)...);
      }(std::index_sequence_for<S...>{});
      // This voids the sample: the real `backward` has a better message, and knows which gradients are needed.
      Context<D>(state).require(((!Floating<X> || (state.reduced_axes & ~shard_axes(arrays[K]->layout)) == 0) && ...),
                                "");
    }
  }
  static void backward_on(const void* op, OpState& state, const Array* arrays, const void* /*nothing*/) {
    backward_on(op, state, arrays, static_cast<Saved<>*>(nullptr));
  }
};

// Only gives a refused call its results' types.
template <class... Y>
struct RefusedOp {
  using result_type = std::tuple<Y...>;

  explicit RefusedOp(const auto& /*op*/) {}
  static constexpr Status check_members() { return {}; }
};

// Chooses the adapter, and decides on a call: by the members too, where `allowed` asks only the signature.
template <class Op, AnyTensor... X>
struct CustomInfer {
  using ByRule = Infer<op::custom<Op>, X...>;
  using mesh = typename ByRule::mesh;
  using First = typename Anchor<X...>::element_type;
  using D = typename mesh::device_type;

  template <std::size_t... R, std::size_t... K>
  static auto* choose(std::index_sequence<R...> results, std::index_sequence<K...> operands) {
    using Forward = ForwardOp<Op, D, Types<ResultElementOf<Op, R, First>...>,
                              Types<SeenAs<typename X::element_type, First>...>, decltype(results), decltype(operands)>;
    if constexpr (!ByRule::ok) {
      return static_cast<RefusedOp<ResultElementOf<Op, R, First>...>*>(nullptr);
    } else if constexpr (Forward::is_callable) {
      return static_cast<Forward*>(nullptr);
    } else {
      return static_cast<
          KernelOp<Op, D, decltype(operands), Pieces<ResultElementOf<Op, 0, First>, D, Fitted<Op, max_operands, X...>>,
                   Pieces<typename X::element_type, D, Fitted<Op, K, X...>>...>*>(nullptr);
    }
  }
  using Adapter = std::remove_pointer_t<decltype(choose(std::make_index_sequence<result_count<Op>>{},
                                                        std::index_sequence_for<X...>{}))>;

  static constexpr InferResult outcome = Adapter::check_members().ok() ? ByRule::outcome : Adapter::check_members();
  static constexpr bool ok = outcome.ok();
};

template <class Op, class... X>
struct ReasonOf<CustomInfer<Op, X...>>
    : Explain<op::custom<Op>, typename CustomInfer<Op, X...>::mesh, CustomInfer<Op, X...>> {};

template <class T, class Op, class... X, std::size_t R>
struct ResultTensor<T, CustomInfer<Op, X...>, R, true>
    : Build<T, typename CustomInfer<Op, X...>::mesh, Fitted<Op, max_operands + R, X...>> {};

}  // namespace detail

/// Runs a user's operation on one to six tensors, and returns its result, or a `std::tuple` of up to four. `Op` has a
/// `static constexpr Signature signature`, and one of these, which every rank calls, even with empty pieces:
/// - `forward(context, results..., operands...)` over `TensorRef`s, which works through a `Context` on any device. For
///   gradients, `backward(context, gradients..., result_gradients..., saved...)` gets what `forward` saved.
/// - `kernel(result, operands...)` over `Piece`s, and `backward(gradients..., result_gradient, operands...)`. What they
///   write starts as zeros.
///
/// Results have the first operand's element type, or `Op::result_type`. A copy of `operation` is kept for `backward`.
/// The first time that either meets a split or a Partial, it is also run on samples to test the signature; and
/// ranks compare the members that are numbers. `static constexpr bool run_check = false` in `Op` turns both off.
template <class Op, detail::AnyTensor A>
auto apply_op(const Op& operation, const A& a, detail::SourceLocation where = {}) {
  using Inferred = detail::CustomInfer<Op, A>;
  return detail::call_op<Inferred>(where, typename Inferred::Adapter(operation), a);
}
template <class Op, detail::AnyTensor A, detail::AnyTensor B>
auto apply_op(const Op& operation, const A& a, const B& b, detail::SourceLocation where = {}) {
  using Inferred = detail::CustomInfer<Op, A, B>;
  return detail::call_op<Inferred>(where, typename Inferred::Adapter(operation), a, b);
}
template <class Op, detail::AnyTensor A, detail::AnyTensor B, detail::AnyTensor C>
auto apply_op(const Op& operation, const A& a, const B& b, const C& c, detail::SourceLocation where = {}) {
  using Inferred = detail::CustomInfer<Op, A, B, C>;
  return detail::call_op<Inferred>(where, typename Inferred::Adapter(operation), a, b, c);
}
template <class Op, detail::AnyTensor A, detail::AnyTensor B, detail::AnyTensor C, detail::AnyTensor D>
auto apply_op(const Op& operation, const A& a, const B& b, const C& c, const D& d, detail::SourceLocation where = {}) {
  using Inferred = detail::CustomInfer<Op, A, B, C, D>;
  return detail::call_op<Inferred>(where, typename Inferred::Adapter(operation), a, b, c, d);
}
// A pack leaves no room for the caller's location.
template <class Op, detail::AnyTensor... X>
  requires(sizeof...(X) > 4 && sizeof...(X) <= detail::max_operands)
auto apply_op(const Op& operation, const X&... operands) {
  using Inferred = detail::CustomInfer<Op, X...>;
  return detail::call_op<Inferred>({}, typename Inferred::Adapter(operation), operands...);
}

}  // namespace typeshard
