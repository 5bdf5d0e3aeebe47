// What operations ask of a rank in reproducible mode. The code behind it is in reproducible/, and only a program that
// sets `LaunchOptions::reproducible` compiles it.
#pragma once

#include <concepts>
#include <cstdint>

#include "typeshard/core/kernel.hpp"
#include "typeshard/core/ref.hpp"
#include "typeshard/layout/layout.hpp"

namespace typeshard::detail {

class BackwardContext;
class DeviceMesh;
class OpCall;
class Rank;
struct TensorImpl;

namespace autograd {
struct GradNode;
struct ReplicaSet;

// A node, and the ranks that give it the same term as this one.
struct Destination {
  GradNode& node;
  const ReplicaSet* replica_set;
};
}  // namespace autograd

// A `Product` of floating types. a and c have type `x`, and b has type `w`.
struct UntypedProduct {
  Transpose how;
  DType x, w;
  Index m, n, k;
  const void *a, *b, *bias;
  void* c;
  bool accumulate = false;
};

// Dimensions [begin, end) of the piece x, over which a sum runs. Without x, this rank has all of the sum.
struct SummedDims {
  const TensorImpl* x = nullptr;
  int begin = 0, end = 0;
};

// A product whose b is that of a rank's experts in `weight`, which is quantised. Collective among those that share it.
using ExpertGemm = void (*)(const TensorImpl& weight, Index expert, UntypedProduct product, const SummedDims& k,
                            const CallSite& site);

// The library's operations give no floating Partial<Sum> in this mode: each finishes its sums itself, in an order that
// only the global sizes decide. A tensor whose type is Partial<Sum> then has a replicated layout.
class Reproducible : public Erased {
 protected:
  using Array = Ref<TensorImpl>;

 public:
  // Before an operation's rule is asked: moves the operands so that only those dimensions of the first stay split.
  virtual void gather_operands(OpCall& call, Mask independent_dims, std::uint64_t unit_dims) = 0;
  // Collective along the axes that split k.
  virtual void gemm(Rank& rank, const UntypedProduct& product, const SummedDims& k, const CallSite& site) = 0;
  // Collective. y, which has memory, gets the sums over the divisor.
  virtual void sum(const TensorImpl& y, const SummedDims& dims, double divisor, const CallSite& site) = 0;
  // Collective: over the pieces of all the ranks of `mesh`.
  virtual double sum_of_squares(const DeviceMesh& mesh, const Array* pieces, Index count, const CallSite& site) = 0;
  // Collective: each element is all zero bits on all but one of the ranks along `axes`, and every rank gets that one's.
  virtual Array merge(const Array& x, Mask axes, const CallSite& site) = 0;

  // Both gradients of a times the matrix b. With `nt`, b is [out..., in...].
  virtual void product_backward(BackwardContext& grad, Transpose how, const Array& a, const Array& b) = 0;
  // `terms` has a global layout, to which operand k was broadcast.
  virtual void broadcast_backward(BackwardContext& grad, int k, const Array& terms) = 0;
  virtual void embedding_backward(BackwardContext& grad, const Array& ids, Index padding) = 0;
  // Writes `kept`, which the backward pass gets again. `quantized` is null for plain weights.
  virtual void experts_forward(OpCall& call, Array (&kept)[5], ExpertGemm quantized) = 0;
  virtual void experts_backward(BackwardContext& grad, ExpertGemm quantized) = 0;

  // Adds a term to a node's gradient.
  virtual void accumulate(autograd::GradNode& node, Array term, const autograd::ReplicaSet* replica_set) = 0;
  // At the end of `accumulate_grad`, and after a failure.
  virtual void finish_gradients() = 0;
  virtual void abandon_gradients() noexcept = 0;

  // The latest mean of `cross_entropy`, before it was rounded.
  double mean_loss = 0;
};

template <class Bool>
struct ReproducibleFactory;

// A bool, whose setting makes a program compile the mode.
struct ReproducibleOption {
  ReproducibleOption() = default;
  template <std::same_as<bool> Bool>
  ReproducibleOption(Bool is_on) {
    constexpr bool is_included = requires { sizeof(ReproducibleFactory<Bool>); };
    static_assert(is_included, "typeshard: LaunchOptions::reproducible needs <typeshard/reproducible.hpp>; include it");
    if constexpr (is_included) make = is_on ? ReproducibleFactory<Bool>::make : nullptr;
  }
  operator bool() const { return make != nullptr; }

  Reproducible* (*make)(Rank& rank, const CallSite& site) = nullptr;
};

// The Partial axes on which the order of a sum would show.
constexpr Mask rounded_sum_axes(const Layout& x) {
  return is_floating(part_type(x.dtype)) && reduction_of(x) == Reduction::sum ? partial_axes(x) : 0;
}

}  // namespace typeshard::detail
