// One step's turn in the backward pass: hands its rule the gradient and the saved values, and passes the results on.
#pragma once

#include <utility>

#include "typeshard/autograd/crossings.hpp"

namespace typeshard::detail::autograd {

[[noreturn]] TYPESHARD_COLD inline void fail_as_written(const Step& step) {
  fail_on(step.mesh.rank().index(), step.site,
          "typeshard: a tensor that backward needs was written after the forward pass made or read it; write to a "
          "clone, or after backward",
          "");
}

[[noreturn]] TYPESHARD_COLD inline void fail_as_unrepeatable(const Arrangement& mesh, const Site& site) {
  fail_on(mesh.rank().index(), site,
          "typeshard: the function given to recompute did something else the second time; capture by value what "
          "changes, such as a loop's index or a key",
          "");
}

// Whether what an edge stands for has been written since.
inline bool is_stale(const Edge& edge) {
  if (edge.saved) return edge.saved->version != edge.version;
  const Step* source = edge.source.get();
  return edge.is_needed && source != nullptr && source->lender &&
         source->lender->shard(source->slot)->version != edge.version;
}

// The operand as it was given: saved, lent, or gathered again.
inline Array operand_of(const Edge& edge, const Site& site) {
  if (edge.saved) return edge.saved;
  Step& source = *edge.source;
  if (source.lender) return source.lender->restore(source.slot, site);
  if (!source.restored) {
    const Array piece = operand_of(source.edges[0], site);
    source.restored = move_to(*piece, {source.mesh, source.layout, nullptr, purpose_of(source)}, source.site);
  }
  return source.restored;
}

// Takes the terms that `copies` copies hold. `keeper` has the saved values: the step, or its second run.
class Turn final : public Backward {
 public:
  Turn(const Sums& sums, Step& step, const Step& keeper, Index copies)
      : sums_(sums), step_(step), keeper_(keeper), copies_(copies) {}

  void run() {
    using Of = Derivative::Of;
    if (step_.closure) {
      (*step_.closure)(*this);
    } else if (step_.derivative.operation == Of::move) {
      move();
    } else if (step_.derivative.operation == Of::to_local) {
      pass_on(back_to_tensor(sums_, step_, gradient(), copies_));
    } else if (step_.derivative.operation == Of::from_local) {
      from_local();
    } else {
      sums_.calculus(step_.layout.dtype).differentiate(*this, step_.derivative);
    }
    // A rule may have had no use for the gradient.
    if (!gradient_) take_terms(nullptr);
  }

  Array gradient() override { return fetch(axes_of(step_.layout, Placement::Kind::replicate)); }
  Array whole_gradient() override { return fetch(0); }

  bool wants(int k) const override {
    return to_size(k) < step_.edges.size() && edge(k).source && edge(k).source->collects();
  }

  Layout layout(int k) const override { return edge(k).layout; }

  Array saved(int k) override {
    return compute::fit(operand_of(keeper_.edges[to_size(k)], step_.site), edge(k).layout, step_.site);
  }

  Array blank(int k) override { return allocate(step_.mesh, gradient_layout(k), step_.site); }

  void give(int k, Array part) override {
    if (!wants(k)) return;
    Step& source = *edge(k).source;
    sums_.deposit(source, sums_.convert(part, source.layout.dtype, step_.site), copies_);
  }

  void give_piece(int k, const Array& piece) override {
    give(k, relabelled(piece, as_type(gradient_layout(k), piece->layout.dtype)));
  }

  const Site& site() const override { return step_.site; }

 private:
  const Edge& edge(int k) const { return step_.edges[to_size(k)]; }

  Array fetch(Mask pending) {
    if (!gradient_) gradient_ = sums_.take(step_, copies_, pending);
    if (pending == 0) gradient_ = sums_.moved(gradient_, whole_layout(step_.layout), step_);
    return gradient_;
  }

  // Along an axis on which every rank has done the same work for the same gradient, they get the same result.
  Layout gradient_layout(int k) {
    const Mask repeated = axes_of(step_.layout, Placement::Kind::replicate) & ~partial_axes(gradient()->layout);
    return replicated_on(dual_of(edge(k).layout), repeated & ~shard_axes(edge(k).layout));
  }

  void pass_on(Crossed part) { sums_.deposit(*edge(0).source, std::move(part.value), part.copies); }

  // Hands the terms to `to` as they are, or drops them.
  void take_terms(Step* to) {
    for (Ref<Term>* link = &step_.terms; *link;) {
      if ((*link)->copies != copies_) {
        link = &(*link)->next;
        continue;
      }
      const Ref<Term> term = std::move(*link);
      *link = std::move(term->next);
      if (to != nullptr) sums_.deposit(*to, std::move(term->value), copies_);
    }
  }

  // The value did not change, so neither does its gradient, and whoever needs that in some placements moves it.
  void move() {
    Step& source = *edge(0).source;
    if (&source.mesh == &step_.mesh) return take_terms(&source);
    pass_on(back_to_view(sums_, step_, gradient(), copies_));
  }

  void from_local() {
    if (reduction_of(step_.layout) != Reduction::sum) {
      const Array terms = alias(*saved(0), step_.mesh, step_.layout, own_box(step_.mesh, step_.layout));
      const Array g = sums_.calculus(step_.layout.dtype).to_winning_terms(whole_gradient(), terms, step_.site);
      return pass_on(back_to_piece(step_, g, copies_));
    }
    // Replicas among rank-local leaves stay equal only if each gets the whole gradient.
    pass_on(back_to_piece(step_, step_.has_local_leaf ? whole_gradient() : gradient(), copies_));
  }

  const Sums& sums_;
  Step& step_;
  const Step& keeper_;
  Index copies_;
  Array gradient_;
};

}  // namespace typeshard::detail::autograd
