// What a backward pass multiplies its auxiliary losses by, so that they keep their proportion to the main loss.
#pragma once

#include "typeshard/autograd/pass.hpp"

namespace typeshard::detail::autograd {

// What `Pipeline::train` sets for every backward pass of one micro-batch.
struct PipelineContext {
  double micro_batch_weight = 1;
  double loss_scale = 1;
  // Along the pipeline's axis; -1 outside `train`.
  int rank = -1;
  // Where a backward pass leaves weights' gradients, if the schedule has a pass for those.
  WeightGradients* weight_gradients = nullptr;
  Index stage = 0;
  bool is_only_micro_batch = false;

  double weight() const { return micro_batch_weight * loss_scale; }
};

// What the caller of `backward` says that the main loss is multiplied by.
struct LossScale {
  // Null if it says nothing.
  const double* value = nullptr;
  // It gave the gradient of a scalar, which is such a factor.
  bool is_seed = false;
};

// Of a float or a double. Waits for the device.
inline double download_scalar(Queue& queue, const std::byte* data, DType type) {
  float narrow = 0;
  double wide = 0;
  auto* target = type == DType::f64 ? reinterpret_cast<std::byte*>(&wide) : reinterpret_cast<std::byte*>(&narrow);
  queue.download(data, target, size_of(type));
  return wide + static_cast<double>(narrow);
}

TYPESHARD_COLD inline double scalar_value(const Sums& sums, const TensorImpl& x, const GradNode& node) {
  const DType wide = wide_type(x.layout.dtype);
  const Array whole = sums.moved(alias(x, x.mesh, x.layout, x.box), whole_layout(x.layout), node);
  return download_scalar(x.rank().queue(), sums.convert(whole, wide, node.site)->data, wide);
}

// Whether the loss ends by multiplying or dividing a scalar by a constant, as in `loss / 4`.
inline bool ends_with_factor(const GradNode& loss) {
  const GradNode* node = &loss;
  while (!node->is_leaf() && (node->fn->kind == GradFn::Kind::redistribute || node->fn->kind == GradFn::Kind::view)) {
    if (!node->edges[0].source) return false;
    node = node->edges[0].source.get();
  }
  if (node->layout.dims != 0 || node->factors == 0 || node->edges[0].needs_grad == node->edges[1].needs_grad)
    return false;
  return has(node->factors, node->edges[0].needs_grad ? 0 : 1);
}

// Where gradients accumulate, the 4 of `loss / 4` may be the number of micro-batches, which must divide auxiliary
// losses too, or part of the main loss, which must not. Either guess would sometimes train the wrong objective.
inline void require_stated_weight(const Pass& pass, const GradNode& loss, const CallSite& site) {
  bool is_repeated = true;
  pass.for_each_leaf([&](const GradNode& leaf) { is_repeated = is_repeated && leaf.has_unscaled_loss; });
  Rank& rank = loss.mesh.rank();
  if ((rank.gradients().accumulating == 0 && !is_repeated) || !ends_with_factor(loss)) return;
  fail_on(rank.index(), site,
          "typeshard: this micro-batch's loss was multiplied by a constant, which its with_loss terms would not get; "
          "pass a weight or loss scale as in backward(loss, 0.25), or call backward(loss, 1) if the constant is for "
          "the main loss alone");
}

}  // namespace typeshard::detail::autograd
