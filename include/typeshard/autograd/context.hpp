// One step's turn in the backward pass: hands its rule the gradient and the saved values, and passes the results on.
#pragma once

#include <cstddef>
#include <utility>

#include "typeshard/autograd/cross_mesh.hpp"
#include "typeshard/compute/shapes.hpp"

namespace typeshard::detail::autograd {

// Whether what an edge stands for has been written since.
inline bool is_stale(const Edge& edge) {
  if (edge.version_guard) return edge.version_guard->is_modified;
  const GradNode* source = edge.source.get();
  return edge.is_needed && source != nullptr && source->fsdp_hook &&
         source->fsdp_hook->shard(source->slot)->version != edge.version;
}

// The operand as it was given: saved, lent, or made again.
inline Array operand_of(const Sums& sums, const Edge& edge, const CallSite& site) {
  if (edge.saved) return edge.saved;
  GradNode& source = *edge.source;
  if (source.fsdp_hook) return source.fsdp_hook->restore(source.slot, site);
  if (source.restored) return source.restored;
  const Derivative& about = source.derivative;
  if (about.repeat != nullptr) {
    Array uses[3];
    for (std::size_t k = 0; k < source.edges.size(); ++k) {
      if (source.edges[k].is_needed) uses[k] = operand_of(sums, source.edges[k], site);
    }
    return source.restored = about.repeat(uses, about, source.site);
  }
  const Array x = operand_of(sums, source.edges[0], site);
  if (about.operation == Derivative::Of::cast) {
    source.restored = sums.convert(x, source.layout.dtype, site);
  } else if (about.operation == Derivative::Of::transpose) {
    source.restored = compute::swap_dims(x, static_cast<int>(about.first), static_cast<int>(about.second), site);
  } else if (about.operation == Derivative::Of::reshape) {
    source.restored = relabelled(x, source.layout);
  } else {
    source.restored = move_to(*x, {source.mesh, source.layout, nullptr, purpose_of(source)}, source.site);
  }
  return source.restored;
}

// Takes the step's terms with one replica_set. `keeper` has the saved values: the step, or its second run.
class Turn final : public BackwardContext {
 public:
  Turn(const Sums& sums, ReplicaSets& replica_sets, GradNode& step, GradNode& keeper)
      : sums_(sums), replica_sets_(replica_sets), step_(step), keeper_(keeper), replica_set_(step.terms->replica_set) {}

  void run() {
    using Of = Derivative::Of;
    if (step_.closure) {
      (*step_.closure)(*this);
    } else if (step_.derivative.operation == Of::move) {
      move();
    } else if (step_.derivative.operation == Of::to_local) {
      pass_on(back_to_tensor(sums_, replica_sets_, step_, gradient(), replica_set_));
    } else if (step_.derivative.operation == Of::from_local) {
      from_local();
    } else {
      sums_.kernels(step_.layout.dtype).differentiate(*this, step_.derivative);
    }
    // A rule may have had no use for the gradient.
    if (!gradient_) take_terms(nullptr);
  }

  Array gradient() override { return fetch(grows() ? 0 : axes_of(step_.layout, Placement::Kind::replicate)); }
  Array whole_gradient() override { return fetch(0); }

  bool wants(int k) const override { return to_size(k) < step_.edges.size() && edge(k).is_wanted; }

  Layout layout(int k) const override { return edge(k).layout; }

  Array saved(int k) override {
    return compute::fit(operand_of(sums_, keeper_.edges[to_size(k)], step_.site), edge(k).layout, step_.site);
  }

  // Terms with other replica_sets have yet to take their turns.
  Array take_saved(int k) override {
    Array x = saved(k);
    if (step_.terms) return x;
    step_.is_spent = true;
    keeper_.edges[to_size(k)].saved = {};
    return x;
  }

  Array sum_so_far(int k, DType type) override {
    GradNode& source = *edge(k).source;
    return source.layout.dtype == type ? Sums::open_sum(source, gradient_layout(k), replica_set_) : Array();
  }

  Array blank(int k) override { return allocate(step_.mesh, gradient_layout(k), step_.site); }

  void give(int k, Array part) override {
    if (!wants(k)) return;
    GradNode& source = *edge(k).source;
    sums_.deposit(source, sums_.convert(part, source.layout.dtype, step_.site), replica_set_);
  }

  void give_piece(int k, const Array& piece) override {
    give(k, relabelled(piece, as_type(gradient_layout(k), piece->layout.dtype)));
  }

  const CallSite& site() const override { return step_.site; }

 private:
  const Edge& edge(int k) const { return step_.edges[to_size(k)]; }

  // Whether a sum that is left pending would have to be made over far more elements, as for an embedding's table.
  bool grows() const {
    const Index own = box_of(step_.layout, {}).count;
    bool is_larger = false;
    for (const Edge& operand : step_.edges) {
      is_larger = is_larger || (operand.is_wanted && box_of(operand.layout, {}).count > 2 * own);
    }
    // Crossings and closures decide for themselves.
    const Derivative::Of operation = step_.derivative.operation;
    return is_larger && operation != Derivative::Of::move && operation != Derivative::Of::from_local;
  }

  Array fetch(Mask pending) {
    if (!gradient_) gradient_ = sums_.take(step_, replica_set_, pending);
    if (pending == 0) gradient_ = sums_.moved(gradient_, whole_layout(step_.layout), step_);
    return gradient_;
  }

  // Along an axis on which every rank has done the same work for the same gradient, they get the same result.
  Layout gradient_layout(int k) {
    const Mask repeated = axes_of(step_.layout, Placement::Kind::replicate) & ~partial_axes(gradient()->layout);
    return replicated_on(dual_of(edge(k).layout), repeated & ~shard_axes(edge(k).layout));
  }

  void pass_on(Crossed part) { sums_.deposit(*edge(0).source, std::move(part.value), part.replica_set); }

  // Hands the terms to `to` as they are, or drops them.
  void take_terms(GradNode* to) {
    for (Ref<Term>* link = &step_.terms; *link;) {
      if ((*link)->replica_set != replica_set_) {
        link = &(*link)->next;
        continue;
      }
      const Ref<Term> term = std::move(*link);
      *link = std::move(term->next);
      if (to != nullptr) sums_.deposit(*to, std::move(term->value), replica_set_);
    }
  }

  // The value did not change, so neither does its gradient, and whoever needs that in some placements moves it.
  void move() {
    GradNode& source = *edge(0).source;
    if (&source.mesh == &step_.mesh) return take_terms(&source);
    pass_on(back_to_view(sums_, replica_sets_, step_, gradient(), replica_set_));
  }

  void from_local() {
    if (reduction_of(step_.layout) != Reduction::sum) {
      const Array terms = alias(*saved(0), step_.mesh, step_.layout, own_box(step_.mesh, step_.layout));
      const Array g = sums_.kernels(step_.layout.dtype).to_winning_terms(whole_gradient(), terms, step_.site);
      return pass_on(back_to_piece(replica_sets_, step_, g, replica_set_));
    }
    // Replicas among rank-local leaves stay equal only if each gets the whole gradient.
    pass_on(back_to_piece(replica_sets_, step_, step_.has_local_leaf ? whole_gradient() : gradient(), replica_set_));
  }

  const Sums& sums_;
  ReplicaSets& replica_sets_;
  GradNode& step_;
  GradNode& keeper_;
  const ReplicaSet* replica_set_;
  Array gradient_;
};

}  // namespace typeshard::detail::autograd
