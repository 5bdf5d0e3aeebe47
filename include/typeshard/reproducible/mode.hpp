// Puts reproducible mode together, and gathers the operands of the operations that have no way of their own.
#pragma once

#include "typeshard/reproducible/experts.hpp"

namespace typeshard::detail {
namespace reproducible {

// The axes that split anything but the independent dimensions split one of those instead, if there is one. Otherwise
// their ranks all do the same work.
inline void gather_operands(OpCall& call, Mask independent_dims, UnitDims units) {
  if (independent_dims == always) return;
  const Layout& first = call.given(0)->layout;
  // Another operand might broadcast along these.
  independent_dims &= ~unit_dims(first);
  Mask axes = 0;
  bool rounds = false;
  for (int k = 0; k < call.info().operands; ++k) {
    if (!call.given(k)) continue;
    axes |= shard_axes(call.given(k)->layout) & ~axes_splitting(first, independent_dims);
    rounds = rounds || !is_integral(call.given(k)->layout.dtype);
  }
  if (!rounds || group_size(first, axes) == 1) return;
  call.prepare_by_rule(units, false);
  call.promise_results();
  for (int k = 0; k < call.info().operands; ++k) {
    if (!call.given(k)) continue;
    const TensorImpl& x = *call.given(k);
    const Layout layout = split_instead(x.layout, axes, k == 0 ? independent_dims : 0);
    if (layout == x.layout) continue;
    const bool is_packed = x.storage && x.storage->access == Access::packed;
    call.replace_operand(k,
                         is_packed ? fit(call.given(k), layout, call.site) : move_to(x, {x.mesh, layout}, call.site));
  }
}

class Mode final : public Reproducible {
 public:
  explicit Mode(Rank& rank) : sums_(rank) {}

  void gather_operands(OpCall& call, Mask independent_dims, UnitDims units) override {
    reproducible::gather_operands(call, independent_dims, units);
  }
  void gemm(Rank& rank, const UntypedProduct& product, const SummedDims& k, const CallSite& site) override {
    reproducible::gemm(rank, product, k, site);
  }
  void sum(const TensorImpl& y, const SummedDims& dims, double divisor, const CallSite& site) override {
    reproducible::sum(y, dims, divisor, site);
  }
  double sum_of_squares(const DeviceMesh& mesh, const Array* pieces, Index count, const CallSite& site) override {
    return reproducible::sum_of_squares(mesh, {pieces, to_size(count)}, site);
  }
  Array merge(const Array& x, Mask axes, const CallSite& site) override { return reproducible::merge(x, axes, site); }

  void product_backward(BackwardContext& grad, Transpose how, const Array& a, const Array& b) override {
    reproducible::product_backward(sums_, grad, how, a, b);
  }
  void broadcast_backward(BackwardContext& grad, int k, const Array& terms) override {
    reproducible::broadcast_backward(sums_, grad, k, terms);
  }
  void embedding_backward(BackwardContext& grad, const Array& ids, Index padding) override {
    reproducible::embedding_backward(sums_, grad, ids, padding);
  }
  void experts_forward(OpCall& call, Array (&kept)[5], ExpertGemm quantized) override {
    reproducible::experts_forward(call, kept, quantized);
  }
  void experts_backward(BackwardContext& grad, ExpertGemm quantized) override {
    reproducible::experts_backward(sums_, grad, quantized);
  }

  void accumulate(GradNode& node, Array term, const autograd::ReplicaSet* replica_set) override {
    sums_.accumulate(node, std::move(term), replica_set);
  }
  void finish_gradients() override { sums_.finish(); }
  void abandon_gradients() noexcept override { sums_.abandon(); }

 private:
  RunningSums sums_;
};

}  // namespace reproducible

template <class Bool>
struct ReproducibleFactory {
  static Reproducible* make(Rank& rank, const CallSite& site) {
    if (rank.may_round()) refuse_as_irreproducible(rank, site, "bf16_products, which rounds on some processors only");
#ifdef __x86_64__
    if (cpu::best_isa() < cpu::Isa::avx2)
      refuse_as_irreproducible(rank, site,
                               "the baseline instruction set (TYPESHARD_ISA), which has no fused multiply-add");
#endif
    return new reproducible::Mode(rank);
  }
};

}  // namespace typeshard::detail
