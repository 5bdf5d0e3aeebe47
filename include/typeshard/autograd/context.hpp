// Differentiates one node: hands its `backward` the gradient and the saved values, and passes the results on.
#pragma once

#include <cstddef>
#include <utility>

#include "typeshard/autograd/cross_mesh.hpp"
#include "typeshard/autograd/weight_gradients.hpp"
#include "typeshard/runtime/chunked_product.hpp"
#include "typeshard/runtime/context.hpp"
#include "typeshard/runtime/slicing.hpp"

namespace typeshard::detail::autograd {

// Whether what an edge stands for has been written since.
inline bool is_stale(const Edge& edge) {
  if (edge.version_guard) return edge.version_guard->is_modified;
  const GradNode* source = edge.source.get();
  return edge.is_needed && source != nullptr && source->fsdp_hook &&
         source->fsdp_hook->shard(source->slot)->version != edge.version;
}

// The operand as it was given: saved, gathered by FSDP, or rematerialized.
inline Array operand_of(const Edge& edge, const CallSite& site) {
  if (edge.saved) return edge.saved;
  GradNode& source = *edge.source;
  if (source.fsdp_hook) return source.fsdp_hook->restore(source.slot, site);
  if (source.restored) return source.restored;
  Array operands[max_operands];
  for (std::size_t k = 0; k < source.edges.size(); ++k) {
    if (source.edges[k].is_needed) operands[k] = operand_of(source.edges[k], site);
  }
  return source.restored =
             source.fn->kind == GradFn::Kind::redistribute
                 ? move_to(*operands[0], {source.mesh, source.layout, nullptr, purpose_of(source)}, source.site)
                 : source.fn->rematerialize(*source.fn, source.op, operands, source.site);
}

// Differentiates a node for those terms of its gradient that one replica set holds. `saver` has the saved values:
// the node itself, or its counterpart in a recomputation.
// It is a template so that g++ does not devirtualize calls to it, and compile it into programs that only infer.
template <class = void>
class NodeBackward final : public BackwardContext {
 public:
  NodeBackward(DelayedGradients& delayed, ReplicaSets& replica_sets, GradNode& node, GradNode& saver)
      : sums_(delayed.sums),
        delayed_(delayed),
        replica_sets_(replica_sets),
        node_(node),
        saver_(saver),
        replica_set_(node.terms->replica_set) {}

  void run() {
    if (node_.fn->kind == GradFn::Kind::redistribute) {
      move();
    } else if (node_.fn->kind == GradFn::Kind::to_local) {
      pass_on(back_to_tensor(sums_, replica_sets_, node_, gradient(), replica_set_));
    } else if (node_.fn->kind == GradFn::Kind::from_local) {
      from_local();
    } else {
      run_operation();
    }
  }

  bool needs_gradient(int k) const override { return edge(k).needs_grad; }
  const Layout& layout(int k) const override { return edge(k).layout; }

  // Along an axis on which every rank has done the same work for the same gradient, they get the same result.
  Layout gradient_layout(int k) override {
    const Mask repeated = axes_of(node_.layout, Placement::Kind::replicate) & ~partial_axes(gradient()->layout);
    return replicated_on(dual_of(layout(k)), repeated & ~shard_axes(layout(k)));
  }

  void accumulate(int k, Array part) override {
    if (!needs_gradient(k)) return;
    GradNode& source = *edge(k).source;
    sums_.accumulate(source, sums_.convert(part, source.layout.dtype, node_.site), replica_set_);
  }

  void accumulate_piece(int k, const Array& piece) override {
    if (!needs_gradient(k)) return;
    const Layout layout = as_type(gradient_layout(k), piece->layout.dtype);
    // The piece itself where it can be, so that its other holders share a reduction of it.
    const bool is_labelled = &piece->mesh == &node_.mesh && piece->layout == layout;
    accumulate(k, is_labelled ? piece : alias(*piece, node_.mesh, layout, own_box(node_.mesh, layout)));
  }

  void accumulate_broadcast(int k, const Array& piece, const Layout& terms) override {
    if (!needs_gradient(k)) return;
    const Box box = own_box(node_.mesh, terms);
    if (Reproducible* mode = node_.mesh.rank().reproducible()) {
      return mode->broadcast_backward(*this, k, alias(*piece, node_.mesh, as_type(terms, piece->layout.dtype), box));
    }
    const GradKernels& kernels = sums_.kernels(piece->layout.dtype);
    accumulate_piece(k, kernels.sum_to(piece, box, own_box(node_.mesh, layout(k)), layout(k).dtype, node_.site));
  }

  Array accumulator(int k, DType type) override {
    GradNode& source = *edge(k).source;
    return source.layout.dtype == type ? Sums::open_sum(source, gradient_layout(k), replica_set_) : Array();
  }

  void accumulate_products(void (*kernel)(const LocalProduct&), const Array& a, const Array& b) override {
    const GradKernels& kernels = sums_.kernels(gradient_->layout.dtype);
    const bool delays = delays_weight_gradient();
    // Once for both.
    const DType type = kernels.gemm_type(node_.mesh.rank().queue(), layout(0).dtype, layout(1).dtype);
    const Array converted = arriving_ || delays ? gradient_ : kernels.convert(gradient_, type, node_.site);
    GradientProduct gradients[2];
    for (int k = 0; k < 2; ++k) {
      if (!needs_gradient(k)) continue;
      const Layout result = gradient_layout(k);
      gradients[k] = {{{a, b, converted}, kernel, node_.site, k, false, &kernels}, edge(k).source, replica_set_};
      gradients[k].output() = unallocated(node_.mesh, result, own_box(node_.mesh, result));
    }
    GradientProduct delayed = delays ? std::exchange(gradients[1], {}) : GradientProduct();
    if (arriving_) multiply_as_it_arrives(gradients);
    for (GradientProduct& gradient : gradients) {
      if (gradient.product.kernel != nullptr) gradient.run(sums_);
    }
    if (delays) delay(std::move(delayed));
  }

  Destination destination(int k) const override { return {*edge(k).source, replica_set_}; }
  const Sums& sums() const override { return sums_; }
  const CallSite& site() const override { return node_.site; }

 private:
  const Edge& edge(int k) const { return node_.edges[to_size(k)]; }

  Array gradient() { return fetch(must_reduce() ? 0 : axes_of(node_.layout, Placement::Kind::replicate)); }

  // Null if this replica set has several.
  const TensorImpl* only_term() const {
    for (const Term* term = node_.terms->next.get(); term != nullptr; term = term->next.get()) {
      if (term->replica_set == replica_set_) return nullptr;
    }
    return node_.terms->value.get();
  }

  ProductLabels labels() const { return node_.fn->labels(layout(0), layout(1), nullptr); }

  // A product multiplies the chunks of a gradient that must be gathered as they arrive.
  void start_gather() {
    const TensorImpl* term = only_term();
    if (term == nullptr || partial_axes(term->layout) != 0) return;
    if (node_.mesh.rank().chunk_size(node_.mesh, shard_axes(term->layout) & ~shard_axes(node_.layout)).rows == 0)
      return;
    const Layout whole = whole_layout(node_.layout);
    const Chunks chunks = chunks_of(node_.mesh, term->layout, whole, labels(), 2);
    if (!chunks) return;
    arriving_ = Ref<ChunkedGather>(
        new ChunkedGather(Sums::pop_term(node_, replica_set_), whole, chunks, purpose_of(node_), node_.site));
    gradient_ = arriving_->result();
    delayed_.compute();
  }

  // Leaves those that need all of dy at once.
  TYPESHARD_COLD void multiply_as_it_arrives(GradientProduct (&gradients)[2]) {
    const ProductLabels labelled = labels();
    Mask chunked = 0;
    for (int k = 0; k < 2; ++k) {
      GradientProduct& gradient = gradients[k];
      if (gradient.product.kernel == nullptr) continue;
      if (arriving_->is_summed_over(labelled, 2, k) && !gradient.can_accumulate()) continue;
      // Each rank takes the blocks in its own order, so replicas would round differently.
      if ((replica_axes(gradient.output()->layout) & arriving_->chunks().step.axes) != 0) continue;
      // Blocks are written while others are read, so the two must not be one sum.
      if (chunked != 0 && gradient.operand.get() == gradients[0].operand.get()) continue;
      chunked |= bit(k);
      gradient.begin();
      if (!gradient.is_in_place) materialize(*gradient.output(), node_.site);
    }
    arriving_->for_each_block([&](const Array& block) {
      for (int k = 0; k < 2; ++k) {
        if (has(chunked, k)) arriving_->multiply_block(gradients[k].product, labelled, 2, block);
      }
    });
    for (int k = 0; k < 2; ++k) {
      if (has(chunked, k)) gradients[k].end(sums_);
    }
  }

  // Outside a pipeline, a weight's gradient waits if the input's is about to be reduced over a link.
  bool delays_weight_gradient() {
    if (node_.mesh.rank().reproducible() != nullptr) return false;
    if (!needs_gradient(1) || !edge(1).source->is_leaf() || edge(1).source->is_finished_at_once) return false;
    if (delayed_.for_later != nullptr) return true;
    if (arriving_ || !needs_gradient(0)) return false;
    const ChunkSize least = node_.mesh.rank().chunk_size(node_.mesh, shard_axes(layout(1)) & ~shard_axes(layout(0)));
    return least.rows > 0 && largest_bytes(layout(0)) >= 2 * least.bytes;
  }

  TYPESHARD_COLD void delay(GradientProduct gradient) {
    const OpScope* scope = node_.mesh.rank().op_scope();
    // Its own handle, since another holder of dy may reduce it in place.
    gradient.product.piece[2] = alias(*gradient_, node_.mesh, gradient_->layout, gradient_->box);
    if (delayed_.for_later == nullptr) {
      if (delayed_.waiting.size() == DelayedGradients::most_waiting) delayed_.compute();
      ++gradient.operand->readers;
    }
    (delayed_.for_later != nullptr ? *delayed_.for_later : delayed_.waiting)
        .push(Ref<WeightGradients::Entry>(
            new WeightGradients::Entry{{}, std::move(gradient), scope != nullptr ? scope->lineage() : Lineage{}, {}}));
  }

  void run_operation() {
    const GradFn& fn = *node_.fn;
    if (fn.labels != nullptr) start_gather();
    if (fn.partial_gradient == PartialGradient::any_placements && only_term() != nullptr &&
        node_.mesh.rank().reproducible() == nullptr) {
      gradient_ = Sums::pop_term(node_, replica_set_);
    }
    // Each result has a node of its own. `backward` is linear, so it takes them one at a time, beside zeros.
    for (int r = 0; r < fn.results; ++r) {
      if (r == node_.result) {
        dy[r] = gradient();
      } else if (const Layout& other = layout(fn.operands + r); is_floating(other.dtype)) {
        dy[r] = allocate(node_.mesh, whole_layout(other), node_.site);
        fill_identity(*dy[r], Reduction::sum);
      }
    }
    restore_saved();
    for (int k = 0; fn.writes_gradients && k < fn.operands; ++k) {
      if (needs_gradient(k)) dx[k] = unallocated(node_.mesh, gradient_layout(k), own_box(node_.mesh, layout(k)));
    }
    OpState state(node_.mesh, node_.site);
    state.grad = this;
    fn.backward(node_.op, state);
    for (Array& value : saved) value = {};
    for (int k = 0; k < fn.operands; ++k) {
      if (dx[k] && dx[k]->storage) accumulate(k, std::move(dx[k]));
    }
  }

  void restore_saved() {
    for (Edge& kept : saver_.edges) {
      if (kept.saved_as == 0) continue;
      const Array x = fit(operand_of(kept, node_.site), kept.layout, node_.site);
      for (int position = 0; position < max_saved; ++position) {
        if (has(kept.saved_as, position)) saved[position] = x;
      }
      // Unless the terms of another replica set need it too.
      if (node_.terms) continue;
      node_.is_freed = true;
      kept.saved = {};
    }
  }

  bool must_reduce() const {
    const PartialGradient policy = node_.fn->partial_gradient;
    if (policy != PartialGradient::reduced_if_smaller) return policy == PartialGradient::reduced;
    const Index own = largest_box(node_.layout).count;
    for (const Edge& operand : node_.edges) {
      if (operand.needs_grad && largest_box(operand.layout).count > 2 * own) return true;
    }
    return false;
  }

  // Along the axes in `pending` it may stay Partial.
  Array fetch(Mask pending) {
    if (!gradient_) gradient_ = sums_.take(node_, replica_set_, pending, delayed_.as_overlapped());
    return gradient_;
  }

  void pass_on(CrossMeshGrad part) { sums_.accumulate(*edge(0).source, std::move(part.value), part.replica_set); }

  // The value did not change, so neither does its gradient, and whoever needs that in some placements moves it.
  void move() {
    GradNode& source = *edge(0).source;
    if (&source.mesh != &node_.mesh)
      return pass_on(back_to_view(sums_, replica_sets_, node_, gradient(), replica_set_));
    while (Array term = Sums::pop_term(node_, replica_set_)) sums_.accumulate(source, std::move(term), replica_set_);
  }

  void from_local() {
    if (reduction_of(node_.layout) != Reduction::sum) {
      const Array terms =
          alias(*operand_of(saver_.edges[0], node_.site), node_.mesh, node_.layout, own_box(node_.mesh, node_.layout));
      const Array g = sums_.kernels(node_.layout.dtype).to_winning_terms(fetch(0), terms, node_.site);
      return pass_on(back_to_piece(replica_sets_, node_, g, replica_set_));
    }
    // Replicas among rank-local leaves stay equal only if each gets the whole gradient.
    pass_on(back_to_piece(replica_sets_, node_, node_.has_local_leaf ? fetch(0) : gradient(), replica_set_));
  }

  const Sums& sums_;
  DelayedGradients& delayed_;
  ReplicaSets& replica_sets_;
  GradNode& node_;
  GradNode& saver_;
  const ReplicaSet* replica_set_;
  Array gradient_;
  Ref<ChunkedGather> arriving_;
};

}  // namespace typeshard::detail::autograd
