// The parallelism options of a training run, and their command-line flags.
#pragma once

#include <CLI/CLI.hpp>
#include <typeshard/pipeline.hpp>
#include <vector>

#include "settings.hpp"

namespace lm {

struct TrainingOptions {
  Index pp = 1;
  Index dp = 1;
  Index cp = 1;
  Index tp = 1;
  Index virtual_stages = 1;
  // 0 for as many as pp.
  Index micro_batches = 0;
  ExpertUse experts;
  bool zero_bubble = false;
  bool fsdp = false;
  bool recompute = false;
  bool bf16 = false;

  // `most` is the limit on the ranks along one axis.
  void add_to(CLI::App& app, Index most) {
    const CLI::Range ranks(Index{1}, most);
    app.add_option("--dp", dp, "Ranks that split the batch; under mpirun, all that the other axes leave")
        ->check(ranks)
        ->capture_default_str();
    app.add_option("--tp", tp, "Ranks that split each layer")->check(ranks)->capture_default_str();
    app.add_option("--cp", cp, "Ranks that split each sequence")->check(ranks)->capture_default_str();
    app.add_option("--pp", pp, "Ranks that share out the layers, as a pipeline")->check(ranks)->capture_default_str();
    app.add_option("--ep", experts.ranks, "Into how many parts the ranks of a stage share out the experts")
        ->check(ranks)
        ->capture_default_str();
    app.add_option("--balance-loss", experts.balance_loss,
                   "The weight of each layer's load-balancing loss; none by default")
        ->check(CLI::Range(0.0, 1e6));
    app.add_option("--bias-rate", experts.bias_rate,
                   "By how much each step moves the experts' selection bias; 0 by default")
        ->check(CLI::Range(0.0, 1e6));
    const CLI::Range counts(Index{1}, Index{1} << 19);
    app.add_option("--virtual-stages", virtual_stages, "Stages of the pipeline on each of those ranks")
        ->check(counts)
        ->capture_default_str();
    app.add_option("--micro-batches", micro_batches, "Parts into which each batch is cut; as many as --pp by default")
        ->check(counts);
    app.add_flag("--zero-bubble,!--no-zero-bubble", zero_bubble,
                 "Delay the weights' gradients, to fill the pipeline's gaps");
    app.add_flag("--fsdp", fsdp, "Split weights, gradients and optimizer state along dp too");
    app.add_flag("--recompute", recompute, "Keep only each block's input, and run it again for the backward pass");
    app.add_flag("--bf16,!--no-bf16", bf16, "Compute in bf16, over fp32 master weights");
  }

  // The axis sizes of a `World`.
  std::vector<Index> sizes() const { return {pp, dp, cp, tp}; }

  Settings applied_to(const Settings& model) const { return using_experts(model, experts, dp * cp * tp); }

  typeshard::PipelineSize pipeline_size() const { return {pp, virtual_stages, micro_batches > 0 ? micro_batches : pp}; }
  typeshard::PipelineOptions pipeline(Index layers) const {
    return {layers, virtual_stages, pipeline_size().micro_batches};
  }
  typeshard::PipelineSchedule schedule() const {
    using typeshard::PipelineSchedule;
    return zero_bubble ? PipelineSchedule::zero_bubble(pipeline_size())
                       : PipelineSchedule::one_f_one_b(pipeline_size());
  }
};

}  // namespace lm
