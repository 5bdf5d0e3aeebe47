// A quick guess at a layout's time and memory, from a dry run of three layers; used only to order the search.
#pragma once

#include <algorithm>

#include "estimate.hpp"

namespace planning {

struct Guess {
  TrainingOptions layout;
  double seconds = 0;
  double bytes = 0;
};

// One probe serves all layouts with the same stage mesh and rows a micro-batch, whatever their number of stages,
// virtual stages and micro-batches.
class Probe {
 public:
  Probe(const Job& job, TrainingOptions layout, Index micro_rows) : job_(job) {
    Job small = job;
    small.settings.layers = 3;
    small.settings.experts.dense_layers = job.settings.experts.dense_layers < job.settings.layers ? 0 : 3;
    layout.pp = 1;
    layout.zero_bubble = false;
    layout.virtual_stages = 3;
    layout.micro_batches = 2;
    DryReport stepped;
    const PeakMemory held = run_as_rank(small, layout, 0, [&](const World<Dry>& world, const Step& step) {
                              restart_dry_report(world);
                              step(2 * micro_rows);
                              stepped = dry_report(world);
                              restart_dry_report(world);
                            }).peak;

    // The three stages are embedding + layer, layer, and layer + head. Only the second micro-batch is steady-state.
    double rest = stepped.seconds;
    for (const PassCost& pass : stepped.passes) {
      rest -= pass.seconds;
      if (pass.micro_batch == 0) continue;
      Part& part = pass.stage == 0 ? first_ : (pass.stage == 1 ? layer_ : last_);
      part.seconds += pass.seconds;
      part.transient = std::max(part.transient, real(pass.peak_bytes - std::max<Index>(pass.kept_bytes, 0)));
      if (!pass.is_backward) part.kept = real(pass.kept_bytes);
    }
    const Settings& model = job.settings;
    const double element = layout.bf16 ? 2 : 4;
    const double shards = layout.fsdp ? real(layout.dp) : 1;
    table_ = element * real(model.vocabulary) * real(model.hidden) / real(layout.tp) / shards;
    weights_ = std::max(real(held.parameters) - (model.tied ? 1 : 2) * table_, 0.0) / 3;
    prefetched_ = layout.fsdp ? real(stepped.peak.gathered_parameters) / 2 : 0;
    state_per_byte_ = real(held.optimizer_state) / real(held.parameters);
    rest_per_byte_ = rest / real(held.parameters);
    boundary_ = element * real(micro_rows) * real(job.length) * real(model.hidden) / real(ranks_of(layout));
  }

  Guess guess(const TrainingOptions& layout) const {
    const auto [ranks, chunks, micro_batches] = layout.pipeline_size();
    const Index layers = job_.settings.layers;
    const Index stages = ranks * chunks;
    Guess guess{layout};
    double busiest = 0;
    double heaviest = 0;
    const Index ends[] = {0, ranks - 1};
    for (const Index pp_rank : ends) {
      const bool is_first = pp_rank == 0;
      const bool is_last = pp_rank + 1 == ranks;
      const Index count = layers / stages * chunks + (layers % stages + ranks - 1 - pp_rank) / ranks;
      const double own = real(count);
      const double tables = is_first && is_last && !job_.settings.tied ? 2 : 1;
      const double weights = own * weights_ + tables * table_;
      const Index after = ranks - 1 - pp_rank;
      const Index in_flight =
          std::min(chunks * micro_batches, chunks == 1 ? after + 1 : (chunks - 1) * ranks + 2 * after + 1);
      double kept = real(in_flight) * own / real(chunks) * layer_.kept + (is_last ? last_.kept - layer_.kept : 0);
      // A delayed weight gradient keeps its product's input and output gradient, about what the layer would save.
      if (layout.zero_bubble) {
        kept += real(std::min(pp_rank + 1, chunks * micro_batches)) * own / real(chunks) *
                std::max(layer_.kept, layer_.transient);
      }
      // Gradients accumulate in fp32. With one micro-batch, they are allocated as the activations are freed.
      const double gradients = layout.bf16 ? 2 * weights : weights;
      const double changing = micro_batches > 1 ? gradients + kept : std::max(gradients, kept);
      const double transient =
          std::max({layer_.transient, is_first ? first_.transient : 0, is_last ? last_.transient : 0});
      guess.bytes = std::max(guess.bytes, weights * (1 + state_per_byte_) + changing + transient + prefetched_);
      busiest = std::max(busiest, own * layer_.seconds + (is_first ? first_.seconds - layer_.seconds : 0) +
                                      (is_last ? last_.seconds - layer_.seconds : 0));
      heaviest = std::max(heaviest, weights);
    }
    const Hardware& hardware = job_.hardware;
    const NetworkLink& link =
        ranks_of(layout) > hardware.ranks_per_host ? hardware.between_hosts : hardware.within_host;
    if (ranks > 1) busiest += 2 * real(chunks) * (link.latency + boundary_ / link.bytes_per_second);
    const double rounds = real(chunks == 1 ? micro_batches : std::max(micro_batches, ranks));
    double filling = real(chunks == 1 ? ranks - 1 : std::min(micro_batches, ranks) - 1) / real(chunks);
    // The bubble shrinks from F + B + W to F + B - W. The three are about equal, but recomputation doubles B.
    if (layout.zero_bubble) filling *= layout.recompute ? 1.0 / 2 : 1.0 / 3;
    guess.seconds = (rounds + filling) * busiest + heaviest * rest_per_byte_;
    return guess;
  }

 private:
  // The cost of one micro-batch, forward and backward. `kept` is the bytes saved for backward, and `transient` the
  // bytes that a pass needs besides.
  struct Part {
    double seconds = 0;
    double kept = 0;
    double transient = 0;
  };

  static double real(Index count) { return static_cast<double>(count); }

  const Job& job_;
  Part first_, layer_, last_;
  // One rank's bytes of one embedding table, and of one layer's weights.
  double table_ = 0;
  double weights_ = 0;
  double prefetched_ = 0;
  double boundary_ = 0;
  // For each byte of weights: the bytes of optimizer state, and the seconds spent after the last pass.
  double state_per_byte_ = 0;
  double rest_per_byte_ = 0;
};

}  // namespace planning
