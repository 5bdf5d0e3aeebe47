// Runs one rank's actions of a pipeline step, on untyped arrays.
#pragma once

#include <cstddef>
#include <utility>
#include <vector>

#include "typeshard/train/pipeline/link.hpp"
#include "typeshard/train/pipeline/schedule.hpp"

namespace typeshard {

/// Rows `offset` to `offset + rows` of a step's batch.
struct MicroBatch {
  Index index = 0;
  Index offset = 0;
  Index rows = 0;
};

namespace detail::pipeline {

// The user's `stages` object, type-erased.
class UntypedStages {
 public:
  // The layout of that layer's input; past the last layer, of the loss's input.
  virtual Layout layout(Index layer, const MicroBatch& batch) = 0;
  virtual double weight(const MicroBatch& batch) = 0;
  virtual Array input(const MicroBatch& batch) = 0;
  virtual Array layer(Index layer, Array x, const MicroBatch& batch) = 0;
  virtual Array loss(Array x, const MicroBatch& batch) = 0;

  // Virtual because they depend on the element types of the activations and of the loss.
  virtual void track(const Array& x, const CallSite& site) = 0;
  virtual void backward(const Array& loss, const CallSite& site) = 0;

 protected:
  ~UntypedStages() = default;
};

struct StepConfig {
  // The pipeline axis alone; and the mesh of the activations between stages.
  const DeviceMesh& pp_mesh;
  const DeviceMesh& boundary;
  // The first layer of each stage, and then the number of layers.
  const std::vector<Index>& starts;
  Index rows = 0;
  double loss_scale = 1;
  // The type in which losses are summed: float or double.
  DType wide = DType::f32;
  CallSite site;
};

class StepRunner {
 public:
  StepRunner(const PipelineSchedule& schedule, const StepConfig& config, UntypedStages& model)
      : schedule_(schedule),
        size_(schedule.size()),
        config_(config),
        site_(config.site),
        model_(model),
        engine_(autograd::Engine::of(config.pp_mesh.rank())),
        slots_(to_size(size_.virtual_stages * size_.micro_batches)),
        weight_gradients_(slots_.size()) {
    if (config.rows < 0) fail(site_, {"a batch has 0 or more rows; given ", config.rows});
    for (Index i = 0; i < size_.micro_batches; ++i) {
      const double weight = batch(i).rows > 0 ? model.weight(batch(i)) : 0;
      if (!(weight >= 0) || !__builtin_isfinite(weight)) {
        fail(site_, {"the weight of micro-batch ", i, " must be finite, and 0 or more"});
      }
      weights_.push_back(weight);
      total_weight_ += weight;
    }
  }

  // After a failure, weights may lack micro-batches that other parameters have.
  ~StepRunner() {
    for (autograd::WeightGradients& left : weight_gradients_) {
      while (const Ref<autograd::WeightGradients::Entry> entry = left.pop()) {
        if (autograd::GradNode* leaf = holder_of_gradient(*entry->gradient.operand)) invalidate_grad(*leaf);
      }
    }
  }

  bool is_empty() const { return total_weight_ == 0; }

  // An exchange overlaps the next pass, unless that pass needs the received tensor. It is awaited before the pass after
  // that, so that peak memory does not depend on timing.
  void operator()() {
    Queue& queue = config_.pp_mesh.rank().queue();
    for (const PipelineAction& action : schedule_.actions(config_.pp_mesh.index())) {
      if (!action.run) start(action);
      if (!counts(action.run)) continue;
      if (slot_of(action.run).input(action.run)) await(slot_of(action.run).arrives_with);
      const bool delays = action.run.is_backward && schedule_.has_weight_gradient_passes();
      const Assigned<autograd::PipelineContext> weighted(
          engine_.pipeline(),
          {share(action.run), config_.loss_scale, static_cast<int>(config_.pp_mesh.index()),
           delays ? &weight_gradients_[index_of(action.run)] : nullptr, action.run.stage, size_.micro_batches == 1});
      queue.begin_pass();
      if (action.run.is_weight_gradient) {
        engine_.backward(config_.pp_mesh.rank(), std::move(weight_gradients_[index_of(action.run)]));
      } else if (action.run.is_backward) {
        backward(action.run);
      } else {
        forward(action.run);
      }
      queue.end_pass(action.run.stage, action.run.micro_batch, action.run.is_backward, action.run.is_weight_gradient);
      await(started_);
    }
    await(started_);
  }

  // The weighted mean loss, from the last pipeline rank. One all-gather, for which the host waits.
  double loss() {
    if (is_empty()) return __builtin_nan("");
    const Index bytes = size_of(config_.wide);
    Queue& queue = config_.pp_mesh.rank().queue();
    const Array own = allocate_bytes(config_.pp_mesh, bytes, site_);
    if (loss_) {
      const Array whole = move_to(*loss_, sums().request(loss_->mesh, autograd::whole_layout(loss_->layout), 0), site_);
      queue.copy(dense_copy(1), bytes, whole->data, own->data);
    } else {
      queue.fill(own->data, 1, bytes,
                 bytes == 4 ? bits_of(static_cast<float>(total_loss_)) : argument_bits(total_loss_));
    }
    // The digest makes the collective fail if ranks were given different batches or layers.
    Digest tag = mix_index(argument_bits(config_.loss_scale), config_.rows);
    for (const Index first : config_.starts) tag = mix_index(tag, first);
    for (const double weight : weights_) tag = mix(tag, argument_bits(weight));
    const Array all = gather_bytes(*own, bit(0), tag, site_);
    return autograd::download_scalar(queue, all->data + (size_.ranks - 1) * bytes, config_.wide);
  }

 private:
  // The state of one micro-batch in one of this rank's stages.
  struct Slot {
    Array x;
    // The stage's output, as the root of its backward pass. It has no data, unless it is the loss.
    Array root;
    Array y;
    Array dy;
    Array dx;
    // The value of `started_` just after the exchange that receives x or dy was started.
    std::size_t arrives_with = 0;

    Array& input(const PipelinePass& pass) { return pass.is_backward ? dy : x; }
    Array& result(const PipelinePass& pass) { return pass.is_backward ? dx : y; }
  };

  const autograd::Sums& sums() const { return engine_.sums(); }
  // Every rank skips micro-batches of weight 0, which add nothing to the loss, and whose own mean would be 0 / 0.
  bool counts(const PipelinePass& pass) const { return pass && weights_[to_size(pass.micro_batch)] > 0; }
  double share(const PipelinePass& pass) const { return weights_[to_size(pass.micro_batch)] / total_weight_; }
  bool is_last(const PipelinePass& pass) const { return pass.stage + 1 == size_.stages(); }

  MicroBatch batch(Index index) const {
    const Index offset = start_of_part(config_.rows, size_.micro_batches, index);
    return MicroBatch{index, offset, start_of_part(config_.rows, size_.micro_batches, index + 1) - offset};
  }

  std::size_t index_of(const PipelinePass& pass) const {
    return to_size(pass.stage / size_.ranks * size_.micro_batches + pass.micro_batch);
  }
  Slot& slot_of(const PipelinePass& pass) { return slots_[index_of(pass)]; }

  Layout layout_after(const PipelinePass& pass) const {
    return model_.layout(config_.starts[to_size(pass.stage + (pass.is_backward ? 0 : 1))], batch(pass.micro_batch));
  }

  void start(const PipelineAction& action) {
    P2pBuffer out;
    P2pBuffer in;
    if (counts(action.sent))
      out = {std::move(slot_of(action.sent).result(action.sent)), pass_index(size_, action.sent)};
    if (counts(action.received)) {
      const PipelinePass consumer = consumer_of(size_, action.received);
      in = {allocate(config_.boundary, layout_after(action.received), site_), pass_index(size_, action.received)};
      slot_of(consumer).input(consumer) = in.array;
      slot_of(consumer).arrives_with = started_ + 1;
    }
    if (!out.array && !in.array) return;
    exchanges_.push_back(start_exchange(config_.pp_mesh, schedule_.peer(action), out, std::move(in), site_));
    ++started_;
  }

  void await(std::size_t exchanges) {
    const std::size_t first = started_ - exchanges_.size();
    for (std::size_t i = 0; first + i < exchanges; ++i) {
      if (exchanges_[i].is_pending()) exchanges_[i].wait();
    }
    if (exchanges == started_) exchanges_.clear();
  }

  void pass_result_on(const PipelinePass& pass, Array result) {
    const PipelinePass consumer = consumer_of(size_, pass);
    (size_.ranks == 1 ? slot_of(consumer).input(consumer) : slot_of(pass).result(pass)) = std::move(result);
  }

  void forward(const PipelinePass& pass) {
    Slot& slot = slot_of(pass);
    const MicroBatch rows = batch(pass.micro_batch);
    const bool trains = schedule_.has_backward();
    Array x = pass.stage == 0 ? model_.input(rows) : std::move(slot.x);
    if (trains && pass.stage > 0) {
      model_.track(x, site_);
      autograd::origin_of(*x)->is_finished_at_once = true;
      slot.x = without_data(*x);
    }
    for (Index i = config_.starts[to_size(pass.stage)]; i < config_.starts[to_size(pass.stage + 1)]; ++i) {
      x = model_.layer(i, std::move(x), rows);
    }
    if (is_last(pass)) x = model_.loss(std::move(x), rows);
    const TensorImpl& y = usable(x, site_);
    if (trains) slot.root = is_last(pass) ? x : without_data(y);
    Array value = reinterpret(y, y.mesh, y.layout, y.box, site_);
    if (is_last(pass)) return add_loss(value, share(pass));
    require_declared_shape(y, pass);
    pass_result_on(pass, std::move(value));
  }

  // A handle with x's grad node and no data, so that x's memory stays only if an operation has saved it for backward.
  static Array without_data(const TensorImpl& x) {
    Array copy(new TensorImpl(x.mesh, x.layout, x.box, {}, nullptr));
    copy->origin = x.origin;
    copy->version = x.version;
    return copy;
  }

  void require_declared_shape(const TensorImpl& y, const PipelinePass& pass) const {
    if (&y.mesh != &config_.boundary) refuse_meshes(y.mesh, config_.boundary, site_);
    const Layout declared = layout_after(pass);
    if (rules::same_tensor(y.layout, declared).ok()) return;
    fail_on(y.rank().index(), site_, rule::stage_shape.text,
            join({"stage ", pass.stage, " gave ", describe(y.layout, y.mesh.names()), " for micro-batch ",
                  pass.micro_batch, ", but shape() says ", describe_extents(declared.extent, declared.dims)}));
  }

  void add_loss(const Array& loss, double factor) {
    const Unrecorded unrecorded(loss->rank());
    const Array wide = sums().convert(loss, config_.wide, site_);
    if (const Reproducible* mode = loss->rank().reproducible()) {
      // Only the total of cross_entropy's means is rounded, so that the micro-batches do not show in it.
      const double value = autograd::download_scalar(loss->rank().queue(), wide->data, config_.wide);
      total_loss_ += factor * (value == static_cast<float>(mode->mean_loss) ? mode->mean_loss : value);
      return;
    }
    const Array term = sums().scale(wide, factor, site_);
    loss_ = sums().add(std::move(loss_), term, site_);
  }

  void backward(const PipelinePass& pass) {
    Slot slot = std::exchange(slot_of(pass), {});
    if (is_last(pass)) {
      model_.backward(slot.root, site_);
    } else if (const autograd::GradNode* root = autograd::origin_of(*slot.root); root != nullptr && root->collects()) {
      engine_.backward(*slot.root, std::move(slot.dy), site_);
    }
    if (pass.stage == 0) return;
    Array dx = std::move(autograd::origin_of(*slot.x)->gradient);
    if (!dx) {
      dx = allocate(slot.x->mesh, slot.x->layout, site_);
      fill_identity(*dx, Reduction::sum);
    }
    // Sends an alias, since the same array may also be a parameter's gradient.
    pass_result_on(pass, alias(*dx, dx->mesh, dx->layout, dx->box));
  }

  const PipelineSchedule& schedule_;
  PipelineSize size_;
  StepConfig config_;
  CallSite site_;
  UntypedStages& model_;
  autograd::Engine& engine_;
  std::vector<double> weights_;
  double total_weight_ = 0;
  std::vector<Slot> slots_;
  std::vector<autograd::WeightGradients> weight_gradients_;
  // The most recently started exchanges.
  std::vector<SendRecv> exchanges_;
  std::size_t started_ = 0;
  Array loss_;
  // Takes its place in reproducible mode.
  double total_loss_ = 0;
};

// Runs a step, and returns its loss.
[[gnu::noinline]] inline double run_step(const PipelineSchedule& schedule, const StepConfig& config,
                                         const std::vector<TiedParameter>& ties, UntypedStages& model) {
  Rank& rank = config.pp_mesh.rank();
  StepRunner runner(schedule, config, model);
  if (!schedule.has_backward()) {
    const Unrecorded unrecorded(rank);
    runner();
    return runner.loss();
  }
  if (!(config.loss_scale > 0) || !__builtin_isfinite(config.loss_scale)) {
    fail(config.site, {"loss_scale must be positive and finite"});
  }
  if (!rank.gradients().is_on) fail(config.site, {"a pipeline cannot train inside NoGrad; call evaluate"});
  if (rank.gradients().accumulating > 0) {
    fail(config.site, {"a pipeline finishes its gradients itself, so it cannot train inside accumulate_grad; its "
                       "steps add up until zero_grad"});
  }
  if (runner.is_empty()) return runner.loss();
  TiedGradients tied(config.pp_mesh, ties, config.site);
  autograd::Engine::of(rank).accumulate(rank, runner);
  tied.sum();
  return runner.loss();
}

}  // namespace detail::pipeline
}  // namespace typeshard
