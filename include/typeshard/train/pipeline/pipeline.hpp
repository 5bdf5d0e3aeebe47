// Pipeline parallelism: the ranks along one mesh axis hold different layers, and micro-batches flow through them.
#pragma once

#include <algorithm>
#include <type_traits>
#include <utility>
#include <vector>

#include "typeshard/train/pipeline/stages.hpp"

namespace typeshard {

/// How a `Pipeline` divides the layers and the batch.
struct PipelineOptions {
  /// The layers of the whole model. They are divided evenly; the last stages get fewest, and perhaps none.
  Index layers = 0;
  /// Stages on each rank. More of them mean a smaller bubble, and more traffic.
  Index virtual_stages = 1;
  Index micro_batches = 1;
  /// If not empty, the number of layers of each stage, instead of an even division.
  std::vector<Index> stage_layers{};
};

/// Layers `first` to `first + count`.
struct LayerRange {
  Index first = 0;
  Index count = 0;
};

namespace detail {

template <AnyAxis A, AnyMesh M, class R>
using InferStages =
    Infer<op::pipeline<A>, typename R::input, M, typename R::layer, typename R::loss, typename R::shape>;

// The part of a pipeline that does not depend on its mesh's type.
class PipelineBase {
 public:
  Index stages() const { return schedule_.size().stages(); }

  /// Whether this rank has the first stage, which makes the input; or the last, which computes the loss.
  bool is_first() const { return pp_mesh().index() == 0; }
  bool is_last() const { return pp_mesh().index() + 1 == pp_mesh().size(); }

  LayerRange layers_of(Index stage, SourceLocation where = {}) const {
    require_stage(stage, {"layers_of", where});
    return LayerRange{starts_[to_size(stage)], starts_[to_size(stage + 1)] - starts_[to_size(stage)]};
  }

  /// Whether the layer is in one of this rank's stages.
  bool holds(Index layer) const {
    const Index stage = std::upper_bound(starts_.begin(), starts_.end(), layer) - starts_.begin() - 1;
    return stage >= 0 && stage < stages() && stage % pp_mesh().size() == pp_mesh().index();
  }

  /// The schedule that `train` runs: by default 1F1B, interleaved if there are virtual stages.
  const PipelineSchedule& schedule() const { return schedule_; }

  /// The schedule must have the pipeline's ranks and virtual stages, and may have any number of micro-batches.
  void set_schedule(PipelineSchedule schedule, SourceLocation where = {}) {
    const CallSite site{"set_schedule", where};
    const PipelineSize& given = schedule.size();
    if (given.ranks != pp_mesh().size() || given.stages() != stages()) {
      fail(site, {"the schedule is for ", given.stages(), " stages on ", given.ranks, " ranks, but the pipeline has ",
                  stages(), " on ", pp_mesh().size()});
    }
    if (!schedule.has_backward()) fail(site, {"a schedule for training needs backward passes"});
    schedule_ = std::move(schedule);
  }

  /// Ties a parameter of which the first and the last stage each have an equal copy: `train` gives both the sum of
  /// their gradients, by one exchange. Ranks that have neither stage may pass an empty handle.
  template <MeshTensor X>
  void tie(const X& weight, SourceLocation where = {}) {
    add_tie(array_of(weight), {0, stages() - 1}, {"tie", where});
  }

  /// Ties a parameter across any stages. All ranks must tie their parameters in the same order.
  template <MeshTensor X>
  void tie(const X& weight, const std::vector<Index>& tied_stages, SourceLocation where = {}) {
    add_tie(array_of(weight), tied_stages, {"tie", where});
  }

 protected:
  TYPESHARD_COLD PipelineBase(const MeshHandle& axis, const PipelineOptions& options, SourceLocation where)
      : pp_mesh_(axis),
        schedule_(
            PipelineSchedule::one_f_one_b({pp_mesh().size(), options.virtual_stages, options.micro_batches}, where)) {
    divide_layers(options, {"Pipeline", where});
  }

  double step(pipeline::UntypedStages& model, const DeviceMesh& boundary, DType wide, Index rows,
              const double* loss_scale, const CallSite& site) const {
    const double scale = loss_scale != nullptr ? *loss_scale : 1;
    const pipeline::StepConfig config{pp_mesh(), boundary, starts_, rows, scale, wide, site};
    if (loss_scale != nullptr) return run_step(schedule_, config, ties_, model);
    return run_step(PipelineSchedule::forward_only(schedule_.size()), config, ties_, model);
  }

 private:
  const DeviceMesh& pp_mesh() const { return device_mesh_of(pp_mesh_); }

  void require_stage(Index stage, const CallSite& site) const {
    if (stage < 0 || stage >= stages()) fail(site, {"a pipeline of ", stages(), " stages has no stage ", stage});
  }

  void divide_layers(const PipelineOptions& options, const CallSite& site) {
    const std::vector<Index>& counts = options.stage_layers;
    if (options.layers < 0) fail(site, {"a pipeline's layers must be 0 or more, but is ", options.layers});
    if (!counts.empty() && counts.size() != to_size(stages())) {
      fail(site, {"stage_layers has one count for each of the ", stages(), " stages; given ",
                  static_cast<Index>(counts.size())});
    }
    starts_.push_back(0);
    for (const Index count : counts) {
      if (count < 0 || count > options.layers - starts_.back()) break;
      starts_.push_back(starts_.back() + count);
    }
    for (Index stage = 1; counts.empty() && stage <= stages(); ++stage) {
      starts_.push_back(pipeline::start_of_part(options.layers, stages(), stage));
    }
    if (starts_.size() != to_size(stages() + 1) || starts_.back() != options.layers) {
      fail(site, {"the counts in stage_layers must be 0 or more, and add up to the ", options.layers, " layers"});
    }
  }

  TYPESHARD_COLD void add_tie(const Array& weight, const std::vector<Index>& tied_stages, const CallSite& site) {
    std::vector<bool> is_holder(to_size(pp_mesh().size()));
    for (const Index stage : tied_stages) {
      require_stage(stage, site);
      is_holder[to_size(stage % pp_mesh().size())] = true;
    }
    if (!is_holder[to_size(pp_mesh().index())]) return;
    const DeviceMesh& mesh = described(weight, site).mesh;
    if (&mesh.rank() != &pp_mesh().rank()) refuse_meshes(mesh, pp_mesh(), site);
    pipeline::TiedParameter tie{SharedHandle::of(weight), {}};
    for (Index rank = 0; rank < pp_mesh().size(); ++rank) {
      if (!is_holder[to_size(rank)]) continue;
      tie.ranks.push_back(rank);
      if (rank != pp_mesh().index() &&
          mesh.copy_of_rank(pp_mesh().rank_at({{rank}})) == mesh.copy_of_rank(mesh.rank().index())) {
        fail_on(mesh.rank().index(), site, rule::stage_mesh.text, "mesh " + mesh.describe());
      }
    }
    const auto is_same = [&](const pipeline::TiedParameter& earlier) { return earlier.held.get() == tie.held.get(); };
    if (std::ranges::any_of(ties_, is_same)) fail(site, {"this parameter is tied already; list all its stages once"});
    if (tie.ranks.size() > 1) ties_.push_back(std::move(tie));
  }

  MeshHandle pp_mesh_;
  PipelineSchedule schedule_;
  // The first layer of each stage, and then the number of layers.
  std::vector<Index> starts_;
  std::vector<pipeline::TiedParameter> ties_;
};

}  // namespace detail

/// Runs a model whose layers are divided along axis `A`. Its tensors are on a `submesh` without that axis, and
/// `stages` is an object with these members, each called only on the rank that holds that part:
///
///     X input(MicroBatch)                          X is the type of the activations between stages
///     X layer(Index, const X&, MicroBatch)
///     scalar loss(const X&, MicroBatch)            the micro-batch's mean
///
/// and these, called on every rank:
///
///     Shape shape(MicroBatch)                      X's, unless static; or shape(layer, MicroBatch), of a layer's input
///     double weight(MicroBatch)                    the denominator of the mean; by default, the rows
template <detail::AnyMesh M, detail::AnyAxis A>
class Pipeline : public detail::PipelineBase {
 public:
  /// No communication.
  Pipeline(const M& mesh, A /*axis*/, const PipelineOptions& options, detail::SourceLocation where = {})
      : PipelineBase(submesh<A>(mesh, where), options, where), mesh_(mesh) {}

  /// Runs a batch of `rows` forward and backward, and adds the gradients of `loss_scale` times its mean loss to the
  /// parameters'. Returns that mean on every rank. Collective over the mesh: each micro-batch crosses each stage
  /// boundary once each way, gradients are reduced once at the end, and the loss takes one small all-gather.
  template <class Stages>
    requires std::is_class_v<std::remove_cvref_t<Stages>>
  auto train(Index rows, Stages&& stages, double loss_scale = 1, detail::SourceLocation where = {}) const {
    using Inferred = detail::InferStages<A, M, detail::pipeline::StageTypes<std::remove_reference_t<Stages>>>;
    if constexpr (Inferred::ok) {
      return run(rows, stages, &loss_scale, {"Pipeline::train", where});
    } else {
      detail::Reason<Inferred>::raise();
      return 0.0;
    }
  }

  /// Returns the same loss as `train`, by forward passes that record no gradients.
  template <class Stages>
    requires std::is_class_v<std::remove_cvref_t<Stages>>
  auto evaluate(Index rows, Stages&& stages, detail::SourceLocation where = {}) const {
    using Inferred = detail::InferStages<A, M, detail::pipeline::StageTypes<std::remove_reference_t<Stages>>>;
    if constexpr (Inferred::ok) {
      return run(rows, stages, nullptr, {"Pipeline::evaluate", where});
    } else {
      detail::Reason<Inferred>::raise();
      return 0.0;
    }
  }

 private:
  template <class Stages>
  double run(Index rows, Stages& stages, const double* loss_scale, const detail::CallSite& site) const {
    using Model = detail::pipeline::TypedStages<Stages>;
    using StageMesh = typename detail::pipeline::Activation<Stages>::mesh_type;
    const StageMesh stage = detail::pipeline::view_like(std::type_identity<StageMesh>{}, mesh_, site.where);
    Model model(stages, device_mesh_of(stage), site);
    return step(model, device_mesh_of(stage), detail::dtype_of<typename Model::wide_type>, rows, loss_scale, site);
  }

  M mesh_;
};

}  // namespace typeshard
