// The backward pass, and the scopes that change what the forward pass keeps for it.
#pragma once

#include <concepts>
#include <utility>

#include "typeshard/ops/op.hpp"
#include "typeshard/ops/scalar.hpp"

namespace typeshard {

namespace op {

/// Loss; or tensor, gradient.
struct backward {
  template <AnyTensor Loss>
  static constexpr InferResult infer() {
    const InferResult tracked = op::requires_grad::infer<Loss>();
    if (!tracked.ok() || Traits<Loss>::declared.dims == 0) return tracked;
    return Status{rule::loss_is_scalar, {{Label::dimensions, Traits<Loss>::declared.dims}}};
  }

  template <AnyTensor X, AnyTensor Gradient>
  static constexpr InferResult infer() {
    const InferResult tracked = op::requires_grad::infer<X>();
    if (!tracked.ok()) return tracked;
    if (const Status status = check_operands<X, Gradient>(); !status.ok()) return status;
    const Layout& gradient = Traits<Gradient>::declared;
    if (reduction_of(gradient) != Reduction::sum) {
      return refuse_placement(rule::partial_extremum, gradient, first_of(partial_axes(gradient)));
    }
    return rules::same_tensor(Traits<X>::declared, gradient);
  }
};

}  // namespace op

namespace detail {

template <Device D, Element T>
auto start_tracking(const Array& x, SourceLocation where) {
  autograd::track<D, T>(x, {"requires_grad", where});
}

// Without a `given` gradient, the result's is the `scale`, or 1.
template <Device D, Floating T>
[[gnu::noinline]] void run_backward(const Array& result, const Array* given, const CallSite& site,
                                    const double* scale = nullptr) {
  const OpScope scope = scope_of(result, site);
  const DeviceMesh& mesh = enter({&result, given}, site);
  const autograd::GradNode* root = autograd::origin_of(*result);
  if (root == nullptr || !root->collects()) {
    fail_on(mesh.rank().index(), site,
            "typeshard: the result depends on no tensor that requires a gradient; call requires_grad() before the "
            "forward pass, and run that outside NoGrad");
  }
  if (result->layout.axes == 0 && root->has_shared_leaf) {
    fail_on(mesh.rank().index(), site,
            "typeshard: one rank's own loss does not say what the whole loss is; make it a tensor with from_local, as "
            "Partial<> if the ranks' losses add up");
  }
  if (scale != nullptr) {
    if (!__builtin_isfinite(*scale)) fail_on(mesh.rank().index(), site, "typeshard: the scale must be finite");
    check_arguments(mesh, {argument_bits(*scale)}, site);
  }
  autograd::Engine& engine = autograd::engine_for<D, T>(mesh.rank());
  // A loss that a pipeline's stage differentiates by itself is also a term of the micro-batch's.
  const double weight = engine.pipeline().weight();
  const Unrecorded unrecorded(mesh.rank());
  Array seed;
  if (given != nullptr) {
    require(rules::same_tensor(result->layout, (*given)->layout), mesh, site);
    seed = reinterpret(**given, mesh, (*given)->layout, (*given)->box, site);
    if (weight != 1) seed = engine.sums().scale(seed, weight, site);
  } else {
    seed = scalar_array<T>(result, scale != nullptr ? weight * *scale : weight, site);
  }
  engine.backward(*result, std::move(seed), site, {scale, given != nullptr && result->layout.dims == 0});
}

// Keeps a call for the backward pass. Each run is of a copy, so that the call's own state starts alike.
template <class Call>
class Rerun final : public autograd::CheckpointRegion {
 public:
  Rerun(Rank& rank, Call call) : rank_(rank), call_(std::move(call)) {}

  auto run() { return autograd::Engine::of(rank_).within(*this, rank_, call_); }

 private:
  void recompute_forward() override { run(); }

  Rank& rank_;
  Call call_;
};

// Sets one of a rank's switches for the length of a scope.
template <bool Gradients::* Switch, bool Value>
class GradientScope {
 public:
  [[nodiscard]] explicit GradientScope(const MeshHandle& mesh, SourceLocation where = {})
      : mesh_(mesh), assigned_(current_rank(mesh, {"a scope", where}).gradients().*Switch, Value) {}

 private:
  MeshHandle mesh_;
  Assigned<bool> assigned_;
};

}  // namespace detail

/// Adds the gradient of the scalar `loss`, in any placements, to `grad()` of every tensor that requires one and that
/// the loss depends on, and frees what the forward pass saved as it goes. Collective: it finishes every sum.
template <detail::AnyTensor Loss>
auto backward(const Loss& loss, detail::SourceLocation where = {}) {
  using Inferred = detail::Infer<op::backward, Loss>;
  if constexpr (Inferred::ok) {
    detail::run_backward<typename Loss::device_type, typename Loss::element_type>(array_of(loss), nullptr,
                                                                                  {"backward", where});
  } else {
    detail::Reason<Inferred>::raise();
  }
}

/// The same for `scale` times the loss and every `with_loss` on the way: a loss scale, a micro-batch's weight, or their
/// product.
template <detail::AnyTensor Loss>
auto backward(const Loss& loss, double scale, detail::SourceLocation where = {}) {
  using Inferred = detail::Infer<op::backward, Loss>;
  if constexpr (Inferred::ok) {
    detail::run_backward<typename Loss::device_type, typename Loss::element_type>(array_of(loss), nullptr,
                                                                                  {"backward", where}, &scale);
  } else {
    detail::Reason<Inferred>::raise();
  }
}

/// The same for a loss whose gradient with respect to `x` is `gradient`, which has x's shape, in any placements.
template <detail::AnyTensor X, detail::AnyTensor Gradient>
auto backward(const X& x, const Gradient& gradient, detail::SourceLocation where = {}) {
  using Inferred = detail::Infer<op::backward, X, Gradient>;
  if constexpr (Inferred::ok) {
    detail::run_backward<typename X::device_type, typename X::element_type>(array_of(x), &array_of(gradient),
                                                                            {"backward", where});
  } else {
    detail::Reason<Inferred>::raise();
  }
}

/// The same where `gradient` has been multiplied by `scale`, which every `with_loss` on the way then gets too.
template <detail::AnyTensor X, detail::AnyTensor Gradient>
auto backward(const X& x, const Gradient& gradient, double scale, detail::SourceLocation where = {}) {
  using Inferred = detail::Infer<op::backward, X, Gradient>;
  if constexpr (Inferred::ok) {
    detail::run_backward<typename X::device_type, typename X::element_type>(array_of(x), &array_of(gradient),
                                                                            {"backward", where}, &scale);
  } else {
    detail::Reason<Inferred>::raise();
  }
}

/// The same value, which no gradient passes through. No communication.
template <detail::AnyTensor X>
X detach(const X& x, detail::SourceLocation where = {}) {
  const detail::CallSite site{"detach", where};
  const detail::TensorImpl& node = usable(array_of(x), site);
  return X(
      detail::with_value_of(reinterpret(node, node.mesh, node.layout, node.box, site), array_of(x), nullptr, site));
}

/// While `const NoGrad scope(mesh);` lives, this rank records nothing.
class [[nodiscard]] NoGrad : detail::GradientScope<&detail::Gradients::is_on, false> {
 public:
  using GradientScope::GradientScope;
};

/// While `const SavePieces scope(mesh);` lives, what a redistribution gathers is not saved for the backward pass,
/// which gathers it once more from this rank's piece.
class [[nodiscard]] SavePieces : detail::GradientScope<&detail::Gradients::saves_pieces, true> {
 public:
  using GradientScope::GradientScope;
};

/// Calls `body`, whose backward passes, one for each micro-batch, add up their gradients on each rank; the sums
/// across ranks are made once, at the end. Inside, `grad()` throws. Collective.
template <detail::AnyMesh M, std::invocable Body>
void accumulate_grad(const M& mesh, Body body, detail::SourceLocation where = {}) {
  detail::Rank& rank = current_rank(mesh, {"accumulate_grad", where});
  detail::autograd::Engine::of(rank).accumulate(rank, body);
}

/// Returns `function(x, others...)`, and saves only copies of the function and its arguments: the backward pass calls
/// it again, collectives and side effects included. So it must do the same both times, and what it refers to must last
/// until then.
template <std::copy_constructible Function, detail::AnyTensor X, std::copy_constructible... Others>
  requires std::invocable<Function&, const X&, const Others&...>
auto recompute(Function function, const X& x, const Others&... others) {
  const detail::DeviceMesh& mesh = described(array_of(x), {"recompute", detail::SourceLocation{}}).mesh;
  if (detail::recorder(mesh) == nullptr || detail::autograd::Engine::of(mesh.rank()).is_in_region()) {
    return function(x, others...);
  }
  auto call = [function = std::move(function), x, others...]() mutable { return function(x, others...); };
  using Region = detail::Rerun<decltype(call)>;
  return detail::Ref<Region>(new Region(mesh.rank(), std::move(call)))->run();
}

}  // namespace typeshard
