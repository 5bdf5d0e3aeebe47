// Products of operands in any placements, into the placements named, by the strategy that moves the fewest bytes.
#pragma once

#include <concepts>
#include <utility>

#include "typeshard/ops/linear.hpp"
#include "typeshard/ops/matmul.hpp"
#include "typeshard/runtime/planned_product.hpp"
#include "typeshard/tensor/redistribute.hpp"

namespace typeshard {

/// The most memory that a rank may use for a product's moved operands and unreduced result.
struct MemoryBudget {
  Index bytes = detail::no_budget;

  MemoryBudget() = default;
  template <std::integral Count>
  constexpr MemoryBudget(Count count)
      : bytes(std::cmp_less(count, detail::no_budget) ? Index(count) : detail::no_budget) {}
};

namespace detail {

// The result of a product of replicated operands, whose labels are the same in any placements.
template <class Product>
constexpr Aligned replicated_product(rules::OperandLayout a, rules::OperandLayout b, rules::OperandLayout bias) {
  const Layout whole[] = {with_placements(a, {}), with_placements(b, {}),
                          bias.layout != nullptr ? with_placements(bias, {}) : Layout{}};
  if constexpr (std::same_as<Product, op::matmul>) {
    return Product::rule({&whole[0], a.units}, {&whole[1], b.units}).outcome;
  } else {
    return Product::rule(whole[0], whole[1], bias.layout != nullptr ? &whole[2] : nullptr).outcome;
  }
}

// What the forward product and its gradients need besides their tensors.
struct ProductTo {
  Packed placements;
  Index budget;
  // For the operands, the result and the bias.
  Combine combine[4];
};

// The sum of dy over its rows, which needs no communication.
TYPESHARD_COLD inline void accumulate_bias_gradient(BackwardContext& grad, const Array& dy) {
  Layout layout = as_type(grad.layout(2), dy->layout.dtype);
  const int rows = dy->layout.dims - layout.dims;
  for (int a = 0; a < layout.axes; ++a) {
    Placement& p = layout.placement[a] = dy->layout.placement[a];
    if (p.is_shard()) p = p.dim < rows ? partial(Reduction::sum) : shard(p.dim - rows, p.order);
  }
  const Box box = own_box(dy->mesh, layout);
  const Array sum = grad.sums().kernels(layout.dtype).sum_to(dy, dy->box, box, grad.layout(2).dtype, grad.site());
  grad.accumulate(2, alias(*sum, dy->mesh, as_type(layout, sum->layout.dtype), box));
}

// Each gradient is a planned product too. The second may start from dy as the first has moved it, so both orders are
// weighed.
TYPESHARD_COLD inline void product_to_backward(BackwardContext& grad, const ProductTo& op, const ProductLabels& labels,
                                               void (*kernel)(const LocalProduct&), const Array& a, const Array& b) {
  const Array& dy = grad.dy[0];
  const DeviceMesh& mesh = dy->mesh;
  const autograd::GradKernels& kernels = grad.sums().kernels(dy->layout.dtype);
  const auto strategy_for = [&](int k, const Layout& of_dy) {
    ShardedProduct product{{grad.layout(0), grad.layout(1), of_dy}, labels, k, op.budget};
    product.tensor[k] = autograd::whole_layout(product.tensor[k]);
    return StrategyCache::find(mesh, product, grad.site());
  };
  Ref<ChosenStrategy> chosen[2];
  int first = grad.needs_gradient(0) ? 0 : 1;
  if (grad.needs_gradient(0) && grad.needs_gradient(1)) {
    Ref<ChosenStrategy> alone[] = {strategy_for(0, dy->layout), strategy_for(1, dy->layout)};
    chosen[0] = alone[0];
    chosen[1] = alone[1];
    // Under a budget, the first's copy of dy would lie beside the second's buffers.
    for (int k = 0; k < 2 && op.budget == no_budget; ++k) {
      Ref<ChosenStrategy> second = strategy_for(1 - k, alone[k]->strategy.local(2));
      if (alone[k]->bytes + second->bytes >= chosen[0]->bytes + chosen[1]->bytes) continue;
      first = k;
      chosen[k] = alone[k];
      chosen[1 - k] = std::move(second);
    }
  } else if (grad.needs_gradient(first)) {
    chosen[first] = strategy_for(first, dy->layout);
  }
  Array moved_dy;
  for (const int k : {first, 1 - first}) {
    if (!chosen[k]) continue;
    Combine combine[4] = {op.combine[0], op.combine[1], kernels.combine(dy->layout.dtype)};
    combine[k] = kernels.combine(grad.layout(k).dtype);
    const Array& source = chosen[k]->strategy.product().tensor[2] == dy->layout ? dy : moved_dy;
    PlannedProduct product(mesh, chosen[k]->strategy,
                           {{a, b, source}, kernel, grad.site(), k, false, &kernels, kernels.add}, combine);
    grad.accumulate(k, product.run(true));
    if (chosen[1 - k] && chosen[1 - k]->strategy.product().tensor[2] != dy->layout) moved_dy = product.operand(2);
  }
}

// The types decide on the call, so this only has to give the result its run-time sizes.
template <class Product>
struct product_to : ProductTo {
  static constexpr bool is_matmul = std::same_as<Product, op::matmul>;
  static constexpr const char* name = is_matmul ? "matmul_to" : "linear_to";
  static constexpr OpTraits traits{
      .optional = bit(2), .takes_any_split = true, .partial_gradient = PartialGradient::any_placements};

  Aligned rule(rules::OperandLayout a, rules::OperandLayout b, rules::OperandLayout bias) const {
    const Aligned whole = replicated_product<Product>(a, b, bias);
    return whole.outcome.ok() ? Aligned(InferResult(with_placements(whole.outcome.layout, placements))) : whole;
  }

  Digest digest(const OpCall& call) const {
    return digest_of_arguments(static_cast<Digest>(placements), budget, call.given(0)->layout.dims);
  }

  template <Device D, Element X, Element W, Element B>
  auto forward(const Context<D>& ctx, Out<X> y, In<X> /*a*/, In<W> /*b*/, In<B> /*bias*/) const {
    const bool is_reproducible = Floating<X> && ctx->rank().reproducible() != nullptr;
    if (is_reproducible) gather_for_result(*ctx->call);
    const OpCall& call = *ctx->call;
    LocalProduct local{
        .piece = {call.operand(0), call.operand(1), is_reproducible ? array_of(y) : Array(), call.operand(2)},
        .site = ctx->site};
    local.add = add_terms<D, X>;
    if constexpr (is_matmul) {
      local.kernel = matmul_kernel<D, X, W>;
    } else {
      local.kernel = linear_kernel<D, X, W, B>;
    }
    is_reproducible ? local.run() : multiply(*y, std::move(local));
    return op::linear<>::save(ctx, call.operand(0), call.operand(1));
  }

  template <Device D, Floating X>
  void backward(const Context<D>& ctx, In<X> dy, const Array& a, const Array& b) const {
    if (ctx->rank().reproducible() != nullptr) return Product::backward(ctx, dy, a, b);
    BackwardContext& grad = *ctx->grad;
    const ProductLabels labelled = Product::labels(grad.layout(0), grad.layout(1), nullptr);
    if constexpr (is_matmul) {
      product_to_backward(grad, *this, labelled, matmul_gradient, a, b);
    } else {
      product_to_backward(grad, *this, labelled, linear_gradient, a, b);
      if (grad.needs_gradient(2)) accumulate_bias_gradient(grad, array_of(dy));
    }
  }

 private:
  // For reproducible mode: each rank gets the rows and columns of its piece of the result, with all that they contract.
  // Batches are computed whole.
  TYPESHARD_COLD void gather_for_result(OpCall& call) const {
    if (budget != no_budget)
      refuse_as_irreproducible(call.rank(), call.site, "a MemoryBudget, since it multiplies whole rows and columns");
    const Layout &a = call.given(0)->layout, &b = call.given(1)->layout;
    const ProductLabels labelled = Product::labels(a, b, call.given(2) ? &call.given(2)->layout : nullptr);
    call.promise_results();
    Layout y = call.result()->layout;
    if (is_matmul && b.dims > 2) y = with_placements(y, {});
    call.result() = unallocated(call.mesh, y, own_box(call.mesh, y));
    for (int k = 0; k < 3 && call.given(k); ++k) {
      Layout layout = call.given(k)->layout;
      for (int axis = 0; axis < y.axes; ++axis) {
        const Placement& p = y.placement[axis];
        const int dim = p.is_shard() ? labelled.dim_of(k < 2 ? k : 3, labelled.of[2][p.dim]) : -1;
        layout.placement[axis] = dim >= 0 ? shard(dim, p.order) : Placement{};
      }
      call.slice(k, layout);
    }
  }

  [[gnu::noinline]] void multiply(TensorImpl& y, LocalProduct local) const {
    const CallSite site = local.site;
    const Layout &a = local.piece[0]->layout, &b = local.piece[1]->layout;
    const ProductLabels labelled = Product::labels(a, b, local.piece[3] ? &local.piece[3]->layout : nullptr);
    const Ref<ChosenStrategy> chosen = StrategyCache::find(y.mesh, {{a, b, y.layout}, labelled, 2, budget}, site);
    share_memory(y, *PlannedProduct(y.mesh, chosen->strategy, std::move(local), combine).run(), site);
  }
};

template <class Product, class... P>
struct ProductToRule {
  template <AnyTensor A, AnyTensor B, class Bias = Absent<typename A::element_type>>
  static constexpr InferResult infer() {
    using M = typename Traits<A>::mesh;
    if constexpr (constexpr Status status = check_operands_of<A, B, Bias>(kinds::standard); !status.ok()) {
      return status;
    } else if constexpr (!AnyMesh<M>) {
      return Status{rule::local_for_global};
    } else {
      const InferResult whole = replicated_product<Product>(as_operand(copy_of(Traits<A>::declared)),
                                                            as_operand(copy_of(Traits<B>::declared)),
                                                            as_operand(copy_of(Traits<Bias>::declared)))
                                    .outcome;
      return whole.ok() ? rules::place(whole.layout, {listed<M, P>()...}) : whole;
    }
  }
};

template <class X>
constexpr Combine combine_of_operand() {
  if constexpr (AnyTensor<X>) return combine_for<X>();
  return nullptr;
}

template <class Product, class Inferred, AnyTensor A, AnyTensor B, class Bias>
constexpr product_to<Product> product_op(MemoryBudget budget) {
  if constexpr (Inferred::ok) {
    constexpr Combine sum =
        Backend<typename A::device_type>::template combine<typename A::element_type, Reduction::sum>;
    return {{packed<Inferred>, budget.bytes, {combine_for<A>(), combine_for<B>(), sum, combine_of_operand<Bias>()}}};
  } else {
    return {};
  }
}

}  // namespace detail

namespace op {

template <class... P>
struct matmul_to : ProductToRule<op::matmul, P...> {};

/// Input, weight, and perhaps bias.
template <class... P>
struct linear_to : ProductToRule<op::linear<>, P...> {};

}  // namespace op

/// `matmul(a, b)` of operands in any placements, in the placements named; axes that are not named are replicated.
/// Collective: each axis splits one of the product's dimensions, such that the busiest rank receives the fewest bytes.
/// With a budget, the operands travel in panels.
template <class... P, detail::AnyTensor A, detail::AnyTensor B>
auto matmul_to(const A& a, const B& b, MemoryBudget budget = {}, detail::SourceLocation where = {}) {
  using Inferred = detail::Infer<op::matmul_to<P...>, A, B>;
  using NoBias = detail::Absent<typename A::element_type>;
  return detail::call_op<Inferred>(where, detail::product_op<op::matmul, Inferred, A, B, NoBias>(budget), a, b,
                                   NoBias{});
}

/// The same for `linear(x, w)`.
template <class... P, detail::AnyTensor X, detail::AnyTensor W>
auto linear_to(const X& x, const W& w, MemoryBudget budget = {}, detail::SourceLocation where = {}) {
  using Inferred = detail::Infer<op::linear_to<P...>, X, W>;
  using NoBias = detail::Absent<detail::Wide<typename X::element_type>>;
  return detail::call_op<Inferred>(where, detail::product_op<op::linear<>, Inferred, X, W, NoBias>(budget), x, w,
                                   NoBias{});
}

/// The same for `linear(x, w, bias)`. The bias, in any placements, moves to where the product is made.
template <class... P, detail::AnyTensor X, detail::AnyTensor W, detail::AnyTensor B>
auto linear_to(const X& x, const W& w, const B& bias, MemoryBudget budget = {}, detail::SourceLocation where = {}) {
  using Inferred = detail::Infer<op::linear_to<P...>, X, W, B>;
  return detail::call_op<Inferred>(where, detail::product_op<op::linear<>, Inferred, X, W, B>(budget), x, w, bias);
}

}  // namespace typeshard
