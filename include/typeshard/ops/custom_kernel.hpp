// The simplest form of a user's operation: `kernel` and `backward` over each rank's pieces, with their static shapes.
#pragma once

#include <cstddef>
#include <utility>

#include "typeshard/layout/view.hpp"
#include "typeshard/ops/custom_rule.hpp"
#include "typeshard/ops/signature_check.hpp"

namespace typeshard {

/// A view of this rank's piece of an operand or of the result, which also knows where it lies in the whole.
template <class T, detail::AnyShape S, detail::Device D>
class Piece : public View<T, S, D> {
 public:
  explicit Piece(const detail::TensorImpl& node)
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
  friend const detail::TensorImpl& node_of(const Piece& piece) { return *piece.node_; }

  const detail::TensorImpl* node_;
};

namespace detail {

// A layout with no static extent along what is split.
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

template <class T, Device D, class Source>
struct Pieces {
  using element = T;
  using writable = Piece<T, typename BuildLocalShape<Source>::type, D>;
  using readable = Piece<const T, typename BuildLocalShape<Source>::type, D>;
  using resized = Pieces<T, D, Resized<Source>>;
  static constexpr bool is_whole = (shard_axes(Source::outcome.layout) | partial_axes(Source::outcome.layout)) == 0;
};

template <class Op, class Result, class... Operands>
concept TakesKernel = requires(const Op& operation) {
  operation.kernel(std::declval<typename Result::writable>(), std::declval<typename Operands::readable>()...);
};

template <class Op, class Result, class... Operands>
concept TakesBackward = requires(const Op& operation) {
  operation.backward(std::declval<typename Operands::writable>()..., std::declval<typename Result::readable>(),
                     std::declval<typename Operands::readable>()...);
};

template <class Op, Device D, class Positions, class Result, class... Operands>
class KernelOp;
template <class Op, Device D, std::size_t... K, class Result, class... Operands>
class KernelOp<Op, D, std::index_sequence<K...>, Result, Operands...> : public UserOp<Op, sizeof...(K)> {
  static constexpr std::size_t count = sizeof...(K);
  static constexpr bool has_backward = NamesBackward<Op> || TakesBackward<Op, Result, Operands...>;
  static constexpr bool is_checked = runs_check<Op> && !(Operands::is_whole && ...);
  using Base = UserOp<Op, count>;
  using Run = void (*)(const void* op, const Array* x, OpState& state);

 public:
  using Base::Base;
  using result_type = StatedElementOf<Op, 0>;

  // A dry run calls neither member.
  static constexpr Status check_members() {
    if (result_count<Op> > 1) return rule::bad_signature;
    if constexpr (holds_data<D>) {
      if (!TakesKernel<Op, Result, Operands...>) return {rule::custom_kernel, {{Label::expected, count + 1}}};
      if (has_backward && (!TakesBackward<Op, Result, Operands...> || !std::is_copy_constructible_v<Op>)) {
        return {rule::custom_backward, {{Label::expected, 2 * count + 1}}};
      }
    }
    return {};
  }

  template <Element Y, Element... X>
  auto forward(const Context<D>& ctx, Out<Y> y, In<X>... x) const {
    ctx.zero(y);
    const Array arrays[] = {array_of(y), array_of(x)...};
    if constexpr (holds_data<D>) {
      const Run run = run_forward<Result, Operands...>;
      Run run_resized = nullptr;
      if constexpr (is_checked) {
        KernelCall test{run, &this->user(), false, Base::can_hold_pointer, false, 1, count, {&*y, &*x...}};
        if constexpr (TakesKernel<Op, typename Result::resized, typename Operands::resized...>) {
          test.run = run_resized = run_forward<typename Result::resized, typename Operands::resized...>;
          test.takes_any_extent = true;
        }
        SignatureCheck::once(test, Op::signature, ctx->site);
      }
      choose(ctx, run, run_resized)(&this->user(), arrays, *ctx.operator->());
    }
    Base::compare_replicas(*y, ctx->site);
    if constexpr (has_backward) return ctx.save_for_backward(array_of(x)...);
  }

  template <Floating Y>
    requires has_backward
  void backward(const Context<D>& ctx, In<Y> dy, const std::same_as<Array> auto&... x) const {
    const Array arrays[] = {allocate(ctx->mesh, ctx->grad->gradient_layout(K), ctx->site)..., array_of(dy), x...};
    (fill_identity(*arrays[K], Reduction::sum), ...);
    if constexpr (holds_data<D>) {
      const Run run = run_backward<Result, Operands...>;
      Run run_resized = nullptr;
      if constexpr (is_checked) {
        KernelCall test{
            run, &this->user(), false, Base::can_hold_pointer, true, 1, count, {arrays[K].get()..., &*dy, x.get()...}};
        if constexpr (TakesBackward<Op, typename Result::resized, typename Operands::resized...>) {
          test.run = run_resized = run_backward<typename Result::resized, typename Operands::resized...>;
          test.takes_any_extent = true;
        }
        SignatureCheck::once(test, Op::signature, ctx->site);
      }
      choose(ctx, run, run_resized)(&this->user(), arrays, *ctx.operator->());
    }
    (ctx->grad->accumulate(K, arrays[K]), ...);
  }

 private:
  // Reproducible mode gathers the operands, so their static extents are no longer those of a piece.
  static Run choose(const Context<D>& ctx, Run run, Run run_resized) {
    constexpr bool fits_any = (std::same_as<typename Operands::readable, typename Operands::resized::readable> && ...);
    if (fits_any || ctx->rank().reproducible() == nullptr) return run;
    if (run_resized != nullptr) return run_resized;
    refuse_as_irreproducible(ctx->rank(), ctx->site,
                             "a kernel that needs the static extents of a piece, since it gets whole operands");
  }

  template <class Y, class... X>
  static void run_forward(const void* op, const Array* x, OpState& /*state*/) {
    Base::user(op).kernel(typename Y::writable(*x[0]), typename X::readable(*x[1 + K])...);
  }
  template <class Y, class... X>
  static void run_backward(const void* op, const Array* x, OpState& /*state*/) {
    Base::user(op).backward(typename X::writable(*x[K])..., typename Y::readable(*x[count]),
                            typename X::readable(*x[count + 1 + K])...);
  }
};

}  // namespace detail
}  // namespace typeshard
