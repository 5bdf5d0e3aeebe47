// The base of all optimizers: parameter groups, state that is sharded like the parameters, and `step`.
#pragma once

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "typeshard/train/optim/clip.hpp"

namespace typeshard {

/// How one step scales the gradients. The stored gradients are not modified.
struct StepOptions {
  /// Clips by the global norm.
  double max_norm = detail::highest<double>;
  /// The factor by which the loss was multiplied to keep `f16` gradients in range. Gradients are divided by it first.
  double loss_scale = 1;
};

/// The result of a step, the same on every rank.
struct StepReport {
  /// The norm of all the gradients as one vector, before clipping.
  double grad_norm = 0;
  /// False if a gradient was not finite, or no rank had one, in which case no weight and no state has changed.
  bool applied = false;
};

class Optimizer;

namespace detail {

// One parameter's optimizer state. The arrays have the parameter's layout, and are allocated on first use.
struct ParameterState {
  std::size_t group = 0;
  // The number of steps in which the parameter had a gradient.
  Index steps = 0;
  Array master{};
  Array moments[2]{};

  bool is_empty() const { return steps == 0 && !master && !moments[0]; }
};

// The parts of an optimizer that a checkpoint saves and loads.
struct OptimizerState {
  Optimizer& owner;
  const char* method;
  // As PyTorch names them.
  const char* const* moment_names;
  const std::vector<Trained>& parameters;
  std::vector<ParameterState>& states;
  Index& steps;
};

}  // namespace detail

/// What `Sgd` and `AdamW` have in common. 16-bit parameters are updated through fp32 master copies.
class Optimizer {
 public:
  virtual ~Optimizer() = default;

  /// Updates the parameters that have a gradient. Collective over the mesh: one all-gather of 24 bytes a rank, for
  /// which the host waits. Throws if the model no longer holds one of the parameters.
  StepReport step(const StepOptions& options = {}, detail::SourceLocation where = {}) {
    const detail::CallSite site{"an optimizer's step", where};
    const detail::Traced traced = detail::operation_span(site);
    mesh().rank().require_current(site);
    detail::require_option(options.max_norm > 0, "max_norm", options.max_norm, "positive", site);
    detail::require_option(options.loss_scale > 0 && __builtin_isfinite(options.loss_scale), "loss_scale",
                           options.loss_scale, "positive and finite", site);
    const detail::OpScope scope(mesh().rank(), site);
    detail::check_arguments(
        mesh(),
        {checked_options(site), detail::argument_bits(options.max_norm), detail::argument_bits(options.loss_scale)},
        site);

    const detail::GlobalNorm found =
        detail::global_norm(mesh(), parameters_, add_squares_, site, first_problem(options, site));
    const double norm = found.value / options.loss_scale;
    if (!found.has_gradient || !__builtin_isfinite(norm)) return {norm, false};
    // Everything that can throw runs before the first weight changes.
    for (std::size_t i = 0; i < parameters_.size(); ++i) {
      if (!parameters_[i].gradient(site)) continue;
      make_state(i, site);
      detail::prepare_write(*parameters_[i].listed.value(), site);
    }
    update(detail::clipping_scale(norm, options.max_norm) / options.loss_scale, site);
    ++steps_;
    for (const detail::Trained& parameter : parameters_) {
      if (parameter.gradient(site)) note_updated(*parameter.listed.value());
    }
    return {norm, true};
  }

  /// Frees the parameters' gradients.
  void zero_grad(detail::SourceLocation where = {}) const {
    const detail::CallSite site{"zero_grad", where};
    mesh().rank().require_current(site);
    for (const detail::Trained& parameter : parameters_)
      detail::autograd::forget_gradient(parameter.listed.handle(), site);
  }

  /// Sets the rate of every parameter group.
  virtual void set_learning_rate(double rate) = 0;

  /// How many steps have been applied.
  Index steps() const { return steps_; }

 protected:
  Optimizer(const detail::MeshHandle& ranks, detail::AddSquares add) : mesh_(ranks), add_squares_(add) {}
  Optimizer(Optimizer&&) = default;
  Optimizer& operator=(Optimizer&&) = default;

  const detail::DeviceMesh& mesh() const { return device_mesh_of(mesh_); }

  // Collective. If it throws, the optimizer is unchanged.
  TYPESHARD_COLD void add_parameters(const Parameters& list, std::size_t group, const detail::CallSite& site) {
    mesh().rank().require_current(site);
    std::vector<detail::Trained> all = parameters_;
    detail::together(mesh(), site, [&] {
      for (const detail::Listed& listed : entries_of(list)) {
        if (!listed.is_trained()) continue;
        require_new(listed);
        all.push_back({listed});
      }
    });
    if (detail::find_owners(mesh(), all, site) == 0) {
      detail::fail(site, {"there is nothing to train: no rank lists a floating-point parameter"});
    }
    for (const detail::Listed& listed : entries_of(list)) {
      if (listed.is_trained() && !listed.is_frozen()) listed.track(listed.handle(), {"requires_grad", site.where});
    }
    parameters_ = std::move(all);
    states_.resize(parameters_.size(), {group});
  }

  std::vector<detail::Trained> parameters_;
  std::vector<detail::ParameterState> states_;
  Index steps_ = 0;

 private:
  // Allocates all the state that a step would, and updates the master weights. A frozen parameter gets no new state.
  friend detail::OptimizerState state_of(Optimizer& optimizer, const detail::CallSite& site) {
    optimizer.mesh().rank().require_current(site);
    for (std::size_t i = 0; i < optimizer.parameters_.size(); ++i) {
      if (optimizer.parameters_[i].listed.is_frozen() && optimizer.states_[i].is_empty()) continue;
      optimizer.make_state(i, site);
    }
    return optimizer.refreshed_state();
  }

  friend void make_state_of(Optimizer& optimizer, std::size_t i, const detail::CallSite& site) {
    optimizer.make_state(i, site);
  }

  // Validates the options of every group, and returns their digest.
  virtual detail::Digest checked_options(const detail::CallSite& site) const = 0;
  virtual int moments_of(std::size_t group) const = 0;
  virtual void update(double scale, const detail::CallSite& site) = 0;
  virtual detail::OptimizerState refreshed_state() = 0;

  // The step has just compared all its inputs across ranks, so the lineage keeps only its digests, not their history.
  static void note_updated(detail::TensorImpl& x) {
    x.lineage = {.digests = merged(x.lineage.digests, {1, 1}), .local = x.lineage.local};
    note_written(x);
  }

  bool trains(const detail::TensorImpl* x) const {
    return std::ranges::any_of(parameters_, [&](const detail::Trained& p) { return p.listed.handle().get() == x; });
  }

  // Whether the model has dropped the parameter, or replaced it by a tensor that this optimizer does not train.
  bool is_replaced(const detail::Trained& parameter, const detail::CallSite& site) const {
    const detail::Listed& listed = parameter.listed;
    const bool is_held = listed.handle()->is_shared();
    const bool has_gradient = static_cast<bool>(parameter.gradient(site));
    // A program that listed one handle may keep training through its own copy of that handle.
    if (is_held && has_gradient && listed.members.size() == 1) return false;
    for (const detail::Ref<detail::Binding>& member : listed.members) {
      if (member->node != listed.handle().get() && !trains(member->node)) return true;
    }
    return !is_held && !has_gradient;
  }

  // The reason why this rank cannot step, or an empty string.
  std::string first_problem(const StepOptions& options, const detail::CallSite& site) const {
    for (const detail::Trained& parameter : parameters_) {
      if (parameter.leaf() == nullptr) continue;
      if (is_replaced(parameter, site)) {
        return detail::join({"'", parameter.listed.name,
                             "' was assigned or destroyed after the optimizer was made, so it would never be trained; "
                             "write into it, as in redistribute_into(w, value), or make the optimizer afterwards"});
      }
      if (options.loss_scale != 1 && parameter.leaf()->has_unscaled_loss) {
        return detail::join({"the gradient of '", parameter.listed.name,
                             "' includes a with_loss that did not get the loss_scale; instead of multiplying the loss, "
                             "pass the scale to backward(loss, scale) or Pipeline::train"});
      }
    }
    return {};
  }

  void require_new(const detail::Listed& listed) const {
    if (!listed.is_frozen() && listed.value()->storage->access == detail::Access::read_only) {
      detail::fail({"'", listed.name, "' borrows const memory, so it cannot be trained; clone it"});
    }
    if (trains(listed.handle().get()))
      detail::fail({"'", listed.name, "' is already in another group of this optimizer"});
  }

  void make_state(std::size_t i, const detail::CallSite& site) {
    const detail::TensorImpl& value = *parameters_[i].listed.value();
    detail::Layout layout = value.layout;
    const bool is_narrow = size_of(layout.dtype) == 2;
    if (is_narrow) layout.dtype = detail::DType::f32;
    const auto make = [&](detail::Array& state) {
      if (!state) {
        state = allocate(value.mesh, layout, value.box, site);
        fill_identity(*state, detail::Reduction::sum);
      } else if (state->layout != layout) {
        detail::fail(site, {"'", parameters_[i].listed.name,
                            "' was split after the optimizer made its state; call fully_shard before the first step, "
                            "save or load"});
      }
    };
    if (is_narrow) make(states_[i].master);
    for (int k = 0; k < moments_of(states_[i].group); ++k) make(states_[i].moments[k]);
  }

  detail::MeshHandle mesh_;
  detail::AddSquares add_squares_;
};

namespace detail {

// Raises the error in an argument's conversion: g++ omits the user's line from an error in an inherited
// constructor.
struct NotAMesh {
  template <Listable Model>
    requires(!AnyMesh<Model>)
  NotAMesh(const Model& /*model*/) {
    CompileError<rule::optimizer_mesh.id, Model>::raise();
  }
};

// `Method` has a `name`, its `Options` and kernel `Rule`, its `moment_names`, and the functions `check(options, site)`,
// `moments(options)` and `rule(options, step, scale)`.
template <class Method>
class OptimizerBy : public Optimizer {
 public:
  using Options = typename Method::Options;

  /// The parameters become group 0, and require gradients unless they are frozen. They may be on any views of `ranks`;
  /// submeshes that list the same name hold replicas. Collective over `ranks`.
  template <AnyMesh M>
  OptimizerBy(const M& ranks, const Parameters& parameters, const Options& settings = {}, SourceLocation where = {})
      : Optimizer(ranks, add_squares<typename M::device_type>), run_(run_updates<typename M::device_type, Rule>) {
    add_group(parameters, settings, where);
  }

  explicit OptimizerBy(NotAMesh model, const Options& settings = {});

  /// Adds a parameter group with its own options, and returns its number. Collective, even if a rank adds none.
  std::size_t add_group(const Parameters& parameters, const Options& settings, SourceLocation where = {}) {
    const CallSite site{Method::name, where};
    Method::check(settings, site);
    add_parameters(parameters, groups_.size(), site);
    groups_.push_back(settings);
    return groups_.size() - 1;
  }

  /// A group's options. They may be changed between steps, identically on all ranks.
  Options& options(std::size_t group = 0, SourceLocation where = {}) {
    if (group < groups_.size()) return groups_[group];
    fail({"options", where},
         {"there is no group ", static_cast<Index>(group), ": the optimizer has ", static_cast<Index>(groups_.size())});
  }

  void set_learning_rate(double rate) override {
    for (Options& group : groups_) group.learning_rate = rate;
  }

 private:
  using Rule = typename Method::Rule;

  static void* data_of(const Array& x) { return x ? x->data : nullptr; }

  Digest checked_options(const CallSite& site) const override {
    Digest digest = 0;
    for (const Options& group : groups_) {
      Method::check(group, site);
      const Rule rule = Method::rule(group, 2, 1);
      digest = mix_bytes(digest, &rule, sizeof rule);
    }
    return digest;
  }

  int moments_of(std::size_t group) const override { return Method::moments(groups_[group]); }

  void update(double scale, const CallSite& site) override {
    ByType<Update<Rule>> pieces;
    for (std::size_t i = 0; i < parameters_.size(); ++i) {
      const Array gradient = parameters_[i].gradient(site);
      if (!gradient) continue;
      const TensorImpl& value = *parameters_[i].listed.value();
      ParameterState& state = states_[i];
      pieces.add(value.layout.dtype,
                 {value.box.count, value.data, gradient->data, data_of(state.master), data_of(state.moments[0]),
                  data_of(state.moments[1]), Method::rule(groups_[state.group], ++state.steps, scale)});
    }
    run_(mesh().rank().queue(), pieces);
  }

  OptimizerState refreshed_state() override {
    ByType<Update<Rule>> pieces;
    for (std::size_t i = 0; i < parameters_.size(); ++i) {
      if (!states_[i].master) continue;
      const TensorImpl& value = *parameters_[i].listed.value();
      pieces.add(value.layout.dtype,
                 {value.box.count, value.data, nullptr, states_[i].master->data, nullptr, nullptr, Rule{}});
    }
    run_(mesh().rank().queue(), pieces);
    return {*this, Method::name, Method::moment_names, parameters_, states_, steps_};
  }

  void (*run_)(Queue& queue, const ByType<Update<Rule>>& pieces);
  std::vector<Options> groups_;
};

}  // namespace detail
}  // namespace typeshard
