// Pipeline parallelism: a mesh axis whose ranks hold different layers, through which micro-batches flow.
#pragma once

#include <algorithm>
#include <concepts>
#include <initializer_list>
#include <type_traits>
#include <utility>
#include <vector>

#include "typeshard/train/pipeline/stages.hpp"

namespace typeshard {

/// How a `Pipeline` shares out the layers and the batch.
struct PipelineOptions {
  /// Of the whole model. They are shared out evenly, the last stages getting fewest, and perhaps none.
  Index layers = 0;
  /// Stages on each rank. More of them mean a smaller bubble, and more traffic.
  Index virtual_stages = 1;
  Index micro_batches = 1;
  /// In place of even shares: how many layers each stage has.
  std::vector<Index> stage_layers{};
};

/// Layers `first` to `first + count`.
struct LayerRange {
  Index first = 0;
  Index count = 0;
};

namespace detail {

// The part of a pipeline that does not depend on its mesh's type.
class PipelineBase {
 public:
  Index stages() const { return schedule_.size().stages(); }

  /// Whether this rank has the first stage, which makes the input; or the last, which computes the loss.
  bool is_first() const { return line().index() == 0; }
  bool is_last() const { return line().index() + 1 == line().size(); }

  LayerRange layers_of(Index stage, SourceLocation where = {}) const {
    require_stage(stage, {"layers_of", where});
    return LayerRange{starts_[to_size(stage)], starts_[to_size(stage + 1)] - starts_[to_size(stage)]};
  }

  /// Whether the layer is in one of this rank's stages.
  bool holds(Index layer) const {
    const Index stage = std::upper_bound(starts_.begin(), starts_.end(), layer) - starts_.begin() - 1;
    return stage >= 0 && stage < stages() && stage % line().size() == line().index();
  }

  /// What `train` follows: 1F1B, interleaved if there are virtual stages, unless another has been set.
  const PipelineSchedule& schedule() const { return schedule_; }

  /// It has the pipeline's ranks and virtual stages, and any number of micro-batches.
  void set_schedule(PipelineSchedule schedule, SourceLocation where = {}) {
    const CallSite site{"set_schedule", where};
    const PipelineSize& given = schedule.size();
    if (given.ranks != line().size() || given.stages() != stages()) {
      fail(site, {"the schedule is for ", given.stages(), " stages on ", given.ranks, " ranks, but the pipeline has ",
                  stages(), " on ", line().size()});
    }
    if (!schedule.has_backward()) fail(site, {"a schedule for training needs backward passes"});
    schedule_ = std::move(schedule);
  }

  /// The first and the last stage each have a copy of this parameter, with equal values: `train` gives both the sum of
  /// their gradients, by one exchange. Ranks that have neither stage may pass an empty handle.
  template <MeshTensor X>
  void tie(const X& weight, SourceLocation where = {}) {
    add_tie(array_of(weight), {0, stages() - 1}, {"tie", where});
  }

  /// The same for any stages. Ranks tie their parameters in one order.
  template <MeshTensor X>
  void tie(const X& weight, const std::vector<Index>& holding_stages, SourceLocation where = {}) {
    add_tie(array_of(weight), holding_stages, {"tie", where});
  }

 protected:
  TYPESHARD_COLD PipelineBase(const MeshHandle& axis, const PipelineOptions& options, SourceLocation where)
      : line_(axis),
        schedule_(
            PipelineSchedule::one_f_one_b({line().size(), options.virtual_stages, options.micro_batches}, where)) {
    share_out(options, {"Pipeline", where});
  }

  double step(pipeline::Work& work, const DeviceMesh& boundary, DType wide, Index rows, const double* loss_scale,
              const CallSite& site) const {
    const pipeline::Plan plan{line(), boundary, starts_, rows, loss_scale != nullptr ? *loss_scale : 1, wide, site};
    if (loss_scale != nullptr) return run_step(schedule_, plan, ties_, work);
    return run_step(PipelineSchedule::forward_only(schedule_.size()), plan, ties_, work);
  }

 private:
  const DeviceMesh& line() const { return device_mesh_of(line_); }

  void require_stage(Index stage, const CallSite& site) const {
    if (stage < 0 || stage >= stages()) fail(site, {"a pipeline of ", stages(), " stages has no stage ", stage});
  }

  void share_out(const PipelineOptions& options, const CallSite& site) {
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

  TYPESHARD_COLD void add_tie(const Array& weight, const std::vector<Index>& holding_stages, const CallSite& site) {
    std::vector<bool> is_holder(to_size(line().size()));
    for (const Index stage : holding_stages) {
      require_stage(stage, site);
      is_holder[to_size(stage % line().size())] = true;
    }
    if (!is_holder[to_size(line().index())]) return;
    const DeviceMesh& mesh = described(weight, site).mesh;
    if (&mesh.rank() != &line().rank()) refuse_meshes(mesh, line(), site);
    pipeline::Tie tie{HeldHandle::of(weight), {}};
    for (Index rank = 0; rank < line().size(); ++rank) {
      if (!is_holder[to_size(rank)]) continue;
      tie.holders.push_back(rank);
      if (rank != line().index() &&
          mesh.copy_of_rank(line().rank_at({{rank}})) == mesh.copy_of_rank(mesh.rank().index())) {
        fail_on(mesh.rank().index(), site, rule::stage_mesh.text, "mesh " + mesh.describe());
      }
    }
    for (const pipeline::Tie& earlier : ties_) {
      if (earlier.handle().get() == weight.get())
        fail(site, {"this parameter is tied already; list all its stages once"});
    }
    if (tie.holders.size() > 1) ties_.push_back(std::move(tie));
  }

  MeshHandle line_;
  PipelineSchedule schedule_;
  // The first layer of each stage, and then the number of layers.
  std::vector<Index> starts_;
  std::vector<pipeline::Tie> ties_;
};

}  // namespace detail

/// Runs a model whose layers are shared out along axis `A`. Its tensors lie on a `submesh` without that axis, and
/// `stages` is an object with these members, each called only on the rank that holds that part:
///
///     X input(MicroBatch)                          X is the type of all that crosses a boundary
///     X layer(Index, const X&, MicroBatch)
///     scalar loss(const X&, MicroBatch)            the micro-batch's mean
///
/// and these, called on every rank:
///
///     Shape shape(MicroBatch)                      X's, unless static; or shape(layer, MicroBatch), of a layer's input
///     double weight(MicroBatch)                    what the mean is over; by default, the rows
template <detail::AnyMesh M, detail::AnyAxis A>
class Pipeline : public detail::PipelineBase {
 public:
  /// No communication.
  Pipeline(const M& mesh, A /*axis*/, const PipelineOptions& options, detail::SourceLocation where = {})
      : PipelineBase(submesh<A>(mesh, where), options, where), mesh_(mesh) {}

  /// Runs a batch of `rows` forward and backward, and adds the gradients of `loss_scale` times its mean loss to the
  /// parameters'. Returns that mean on every rank. Collective over the mesh: each boundary is crossed once each way for
  /// each micro-batch, sums of gradients are made once at the end, and the loss takes one small all-gather.
  template <class Stages>
    requires std::is_class_v<std::remove_cvref_t<Stages>>
  auto train(Index rows, Stages&& stages, double loss_scale = 1, detail::SourceLocation where = {}) const {
    using Inferred = detail::StagesJudgement<A, M, detail::pipeline::Results<std::remove_reference_t<Stages>>>;
    if constexpr (Inferred::ok) {
      return run(rows, stages, &loss_scale, {"Pipeline::train", where});
    } else {
      detail::Reason<Inferred>::raise();
      return 0.0;
    }
  }

  /// The same loss by forward passes alone, of which nothing is recorded.
  template <class Stages>
    requires std::is_class_v<std::remove_cvref_t<Stages>>
  auto evaluate(Index rows, Stages&& stages, detail::SourceLocation where = {}) const {
    using Inferred = detail::StagesJudgement<A, M, detail::pipeline::Results<std::remove_reference_t<Stages>>>;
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
    using Work = detail::pipeline::TypedWork<Stages>;
    using StageMesh = typename detail::pipeline::Boundary<Stages>::mesh_type;
    const StageMesh stage = detail::pipeline::view_like(std::type_identity<StageMesh>{}, mesh_, site.where);
    Work work(stages, device_mesh_of(stage), site);
    return step(work, device_mesh_of(stage), detail::dtype_of<typename Work::wide_type>, rows, loss_scale, site);
  }

  M mesh_;
};

}  // namespace typeshard
