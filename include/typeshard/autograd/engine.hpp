// A rank's tape: records nodes, and runs backward passes over them.
#pragma once

#include <concepts>
#include <utility>

#include "typeshard/autograd/checkpoint.hpp"
#include "typeshard/autograd/grad_kernels.hpp"
#include "typeshard/autograd/loss_weight.hpp"
#include "typeshard/core/scope_exit.hpp"

namespace typeshard::detail::autograd {

class Engine final : public Tape {
 public:
  static Engine& of(Rank& rank) {
    Ref<Erased>& tape = rank.gradients().tape;
    if (!tape) tape = Ref<Erased>(new Engine);
    return static_cast<Engine&>(*tape);
  }

  Sums& sums() { return sums_; }
  Reducer& reducer() { return reducer_; }
  bool is_in_pass() const { return is_in_pass_; }
  PipelineContext& pipeline() { return pipeline_; }

  // Whatever made x is forgotten.
  GradNode& make_leaf(TensorImpl& x, const CallSite& site) {
    auto* leaf = new GradNode(x, 0, site);
    x.origin = Ref<Erased>(leaf);
    // The terms of a maximum cannot be added up, so its gradient is kept whole.
    if (reduction_of(x.layout) != Reduction::sum) leaf->layout = whole_layout(x.layout);
    leaf->has_local_leaf = x.layout.axes == 0;
    leaf->has_shared_leaf = x.layout.axes > 0;
    Count* count = leaves_.get();
    while (count != nullptr && count->mesh != &x.mesh) count = count->next.get();
    if (count == nullptr) count = (leaves_ = Ref<Count>(new Count{{}, &x.mesh, 0, std::move(leaves_)})).get();
    leaf->sequence = count->leaves++;
    return *leaf;
  }

  // `seed` is the gradient of `result`, which is tracked, and belongs to nothing else. It has been multiplied by
  // `scale` and by the pipeline's weight.
  void backward(const TensorImpl& result, Array seed, const CallSite& site, LossScale scale = {}) {
    const Traced traced = operation_span(site);
    Rank& rank = result.rank();
    if (is_in_pass_ || region_ != nullptr) {
      fail_on(rank.index(), site, "typeshard: backward cannot run inside recompute, or inside another backward");
    }
    const Ref<GradNode> root = Ref<GradNode>::share(*origin_of(result));
    if (!root->is_leaf() && root->version != result.version) fail_as_written(*root);
    Pass pass(sums_, replica_sets_, reducer_, ++passes_, pipeline_.weight_gradients);
    pass.prepare(*root);
    const Assigned<bool> running(is_in_pass_, true);
    const Unrecorded unrecorded(rank);
    if (const OpScope* call = OpScope::of_user(rank); call != nullptr && result.layout.axes > 0) {
      rank.log().merge(root->gradient_lineage, call->lineage_on(result.mesh));
    }
    replica_sets_.start_from(result.mesh);
    const OpScope scope(rank, Lineage{});
    const Assigned<double> weighted(rank.gradients().loss_weight,
                                    auxiliary_loss_weight(pass, *root, *seed, scale, site));
    finish(pass, [&] { pass.run(*root, std::move(seed)); });
  }

  // Computes what a backward pass of a pipeline left for later.
  TYPESHARD_COLD void backward(Rank& rank, WeightGradients gradients) {
    Pass pass(sums_, replica_sets_, reducer_, ++passes_);
    const Assigned<bool> running(is_in_pass_, true);
    const Unrecorded unrecorded(rank);
    const OpScope scope(rank, Lineage{});
    finish(pass, [&] { pass.run(std::move(gradients)); });
  }

  // Runs `body`, in which backward passes leave sums unfinished, and finishes them.
  template <std::invocable Body>
  void accumulate(Rank& rank, Body& body) {
    int& depth = rank.gradients().accumulating;
    try {
      {
        const Assigned<int> inside(depth, depth + 1);
        body();
      }
      if (depth > 0) return;
      if (Reproducible* mode = rank.reproducible()) mode->finish_gradients();
      reducer_.finish(true);
    } catch (...) {
      if (Reproducible* mode = rank.reproducible()) mode->abandon_gradients();
      reducer_.abandon();
      throw;
    }
  }

  // A parameter, frozen or not, or its gradient, takes the value alone.
  void overwritten(TensorImpl& target, const Array& x, const CallSite& site) override {
    const GradNode* origin = origin_of(target);
    if (target.is_gradient || target.is_frozen || (origin != nullptr && origin->is_leaf())) return;
    target.origin = {};
    const Use use{&x};
    record(target, {redistribute_backward, &use}, site);
  }

  // Within a region, an inner one is only part of it.
  bool is_in_region() const { return region_ != nullptr; }

  // Runs the operations of a region, which save nothing the first time, and are collected the second.
  template <std::invocable Body>
  auto within(CheckpointRegion& region, Rank& rank, Body body) {
    const Assigned<CheckpointRegion*> inside(region_, &region);
    const Assigned<bool> recording(rank.gradients().is_on, true);
    const Assigned<bool> saving(rank.gradients().saves_pieces, false);
    region.begin(rank);
    const ScopeExit end_run([&] { region.end(rank); });
    const Assigned<Index> recomputed(rank.gradients().recomputed_from, region.first_array());
    return body();
  }

 private:
  struct Count : Counted {
    const DeviceMesh* mesh;
    Index leaves;
    Ref<Count> next;
  };

  template <std::invocable Run>
  void finish(const Pass& pass, Run run) {
    try {
      run();
      reducer_.finish(false);
    } catch (...) {
      pass.for_each_leaf(invalidate_grad);
      reducer_.abandon();
      throw;
    }
  }

  // Returns the factor for auxiliary losses, and leaves on the leaves what an optimizer checks about their gradients.
  double auxiliary_loss_weight(const Pass& pass, const GradNode& root, const TensorImpl& seed, LossScale scale,
                               const CallSite& site) const {
    const bool is_in_pipeline = pipeline_.rank >= 0;
    double weight = pipeline_.weight() * (scale.value != nullptr ? *scale.value : 1);
    if (pass.has_auxiliary_loss() && scale.value == nullptr) {
      if (scale.is_seed) weight = scalar_value(sums_, seed, root);
      if (!scale.is_seed && !is_in_pipeline) require_stated_weight(pass, root, site);
    }
    const bool is_scaled = scale.value != nullptr || scale.is_seed || pipeline_.loss_scale != 1;
    pass.for_each_leaf([&](GradNode& leaf) {
      if (pass.has_auxiliary_loss() && !is_scaled) leaf.has_unscaled_loss = true;
      if (!is_in_pipeline) return;
      leaf.pipeline_rank = pipeline_.rank;
      leaf.tie = 0;
    });
    return weight;
  }

  void record(TensorImpl& result, const Recorded& call, const CallSite& site) override {
    const OpScope* scope = result.rank().op_scope();
    if (region_ != nullptr) region_->note(result, call, scope != nullptr ? scope->lineage().local : 0);
    if (!is_floating(result.layout.dtype)) return;
    const auto source_of = [&](int k) {
      const Array* given = call.uses[k].given;
      return k < call.fn.operands && given != nullptr && *given ? origin_of(**given) : nullptr;
    };
    Mask wanted = 0;
    for (int k = 0; k < call.fn.operands; ++k) {
      if (const GradNode* source = source_of(k); source != nullptr && source->collects()) wanted |= bit(k);
    }
    const bool computes = call.fn.kind == GradFn::Kind::operation;
    const bool rematerializes =
        region_ == nullptr && (!computes || wanted != 0) && is_worth_rematerializing(call, result);
    if (wanted == 0 && !rematerializes) return;

    Ref<GradNode> node(new GradNode(result, to_size(call.count), site));
    node->sequence = ++nodes_;
    node->fn = &call.fn;
    if (call.fn.copy != nullptr) node->op_owner = call.fn.copy(call.op, node->op);
    node->result = call.result;
    node->factors = call.factors;
    if (scope != nullptr && result.layout.axes > 0) node->lineage = scope->lineage();
    node->has_gradient = wanted != 0;
    node->is_rematerialized = rematerializes;
    for (int k = 0; k < call.count; ++k) {
      const Use& use = call.uses[k];
      Edge& edge = node->edges[to_size(k)];
      edge.needs_grad = has(wanted, k);
      if (use.given == nullptr || !*use.given) continue;
      connect(*node, edge, use, source_of(k));
      if ((use.needed_by & wanted) != 0) edge.saved_as = use.saved_as;
      // What it will be rematerialized from is saved now, unless that can be had later.
      if (edge.saved_as != 0 || (rematerializes && (computes || !is_restorable(edge.source.get())))) {
        keep(edge, **use.given, site);
      }
    }
    if (region_ != nullptr) region_->add(node);
    result.origin = Ref<Erased>(node.release());
  }

  static void connect(GradNode& node, Edge& edge, const Use& use, GradNode* source) {
    const TensorImpl& x = **use.given;
    edge.layout = (use.fitted != nullptr ? *use.fitted : x).layout;
    edge.version = x.version;
    if (source == nullptr) return;
    edge.source = Ref<GradNode>::share(*source);
    node.has_local_leaf = node.has_local_leaf || source->has_local_leaf;
    node.has_shared_leaf = node.has_shared_leaf || source->has_shared_leaf;
    node.has_written_operand = node.has_written_operand || (!source->is_leaf() && source->version != x.version);
  }

  void keep(Edge& edge, TensorImpl& x, const CallSite& site) const {
    edge.is_needed = true;
    GradNode* source = edge.source.get();
    if (source != nullptr && source->fsdp_hook) return;
    if (region_ != nullptr && !region_->is_recomputing()) return;
    if (region_ == nullptr && is_restorable(source) && !source->is_freed) {
      for (; source != nullptr && source->is_rematerialized; source = source->edges[0].source.get()) {
        if (std::exchange(source->edges[0].is_needed, true)) break;
      }
      return;
    }
    if (!x.version_guard) x.version_guard = Ref<VersionGuard>(new VersionGuard);
    edge.version_guard = x.version_guard;
    edge.saved = snapshot(x, site);
  }

  Sums sums_;
  ReplicaSets replica_sets_;
  Reducer reducer_{sums_};
  Ref<Count> leaves_;
  PipelineContext pipeline_;
  CheckpointRegion* region_ = nullptr;
  Index nodes_ = 0;
  Index passes_ = 0;
  bool is_in_pass_ = false;
};

// The rank's tape, able to differentiate in T. Only a program that comes here compiles the rules.
template <Device D, Floating T>
Engine& engine_for(Rank& rank) {
  Engine& engine = Engine::of(rank);
  engine.sums().provide(dtype_of<Wide<T>>, GradKernelsIn<D, Wide<T>>::table);
  return engine;
}

// For an operation from From to To. A stretch of doubles between floats, or the reverse, holds neither a leaf nor the
// loss, but always has such an operation from double at one end.
template <Device D, class From, class To>
void bridge([[maybe_unused]] const Array& x) {
  if constexpr (std::same_as<From, double> && Floating<To> && !std::same_as<To, double>) {
    if (!is_tracked(x)) return;
    engine_for<D, double>(x->rank());
    engine_for<D, float>(x->rank());
  }
}

template <Device D, Floating T>
void track(const Array& x, const CallSite& site) {
  Engine& engine = engine_for<D, T>((described(x, site).strides != nullptr ? usable(x, site) : *x).rank());
  x->is_frozen = false;
  TensorImpl& value = *stored(x);
  const GradNode* origin = origin_of(value);
  if (origin != nullptr && origin->is_leaf()) return;
  GradNode& leaf = engine.make_leaf(value, site);
  // A shard goes by its parameter's number, whenever it is asked for.
  if (&value != x.get()) leaf.sequence = origin_of(*x)->sequence;
}

}  // namespace typeshard::detail::autograd
