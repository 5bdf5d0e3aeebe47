// Estimates a training step: runs finetune's trainer on the Dry device, as one rank of each kind of pipeline stage.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <exception>
#include <functional>
#include <map>
#include <thread>
#include <typeshard/dry_run.hpp>
#include <vector>

#include "../lm/trainer.hpp"

namespace planning {

using namespace lm;

// Everything about a training run but its layout.
struct Job {
  Settings settings;
  Index rows = 0;
  Index length = 0;
  Hardware hardware{};
};

inline Index ranks_of(const TrainingOptions& layout) { return layout.pp * layout.dp * layout.cp * layout.tp; }

// Bounds a dry run's time, since each pass takes about a tenth of a millisecond.
inline void require_few_passes(const Job& job, const TrainingOptions& layout) {
  constexpr double most = 1e6;
  const auto [ranks, chunks, micro_batches] = layout.pipeline_size();
  if (static_cast<double>(std::max(job.settings.layers, ranks * chunks)) * static_cast<double>(micro_batches) <= most)
    return;
  throw Error("typeshard: a dry run takes at most 1000000 passes, which is the layers or stages times --micro-batches");
}

// Calls `work(0)` to `work(count - 1)` on a few threads, and rethrows the exception with the lowest index.
inline void in_parallel(std::size_t count, const std::function<void(std::size_t)>& work) {
  std::vector<std::exception_ptr> failures(count);
  std::atomic<std::size_t> next{0};
  const auto worker = [&] {
    for (std::size_t i = next++; i < count; i = next++) {
      try {
        work(i);
      } catch (...) {
        failures[i] = std::current_exception();
      }
    }
  };
  std::vector<std::thread> helpers;
  const std::size_t cores = std::thread::hardware_concurrency();
  const std::size_t threads = std::min({count, cores, std::size_t{8}});
  while (helpers.size() + 1 < threads) helpers.emplace_back(worker);
  worker();
  for (std::thread& helper : helpers) helper.join();
  for (const std::exception_ptr& failure : failures) {
    if (failure) std::rethrow_exception(failure);
  }
}

// Runs one training step on a batch of `rows` sequences.
using Step = std::function<void(Index rows)>;

// Builds the trainer of rank `rank` on the Dry device, and calls `script` to run its steps.
inline DryReport run_as_rank(const Job& job, const TrainingOptions& layout, Index rank,
                             const std::function<void(const World<Dry>&, const Step&)>& script) {
  const auto run = [&](const World<Dry>& world) {
    with_trainer(world, job.settings, layout,
                 [&](auto& trainer) { script(world, [&](Index rows) { trainer.step(Batch{rows, job.length, {}}); }); });
  };
  return dry_run<World<Dry>>(layout.sizes(), rank, run, job.hardware);
}

// With virtual stages, what FSDP prefetches depends on the order of all the passes of the previous step.
inline bool needs_whole_first_step(const TrainingOptions& layout) { return layout.fsdp && layout.virtual_stages > 1; }

// Reports a rank's second step, since the first allocates the optimizer's state and records FSDP's prefetch order. The
// peak memory also covers building the model.
inline DryReport second_step(const Job& job, const TrainingOptions& layout, Index rank) {
  PeakMemory earlier;
  DryReport report = run_as_rank(job, layout, rank, [&](const World<Dry>& world, const Step& step) {
    step(needs_whole_first_step(layout) ? job.rows : 1);
    earlier = dry_report(world).peak;
    restart_dry_report(world);
    step(job.rows);
  });
  if (earlier.total() > report.peak.total()) report.peak = earlier;
  return report;
}

// Groups the pipeline ranks that hold the same kinds of layer, and so do the same work. The first rank of each group
// has the most micro-batches in flight. Under --zero-bubble, later ranks keep more for their weights' gradients, so the
// last but one is a group of its own.
struct StageKinds {
  StageKinds(const Settings& model, TrainingOptions layout) {
    layout.micro_batches = 1;
    dry_run<Mesh<Dry, pp>>(layout.pp, 0, [&](const Mesh<Dry, pp>& line) {
      const Pipeline pipeline(line, pp{}, layout.pipeline(model.layers));
      std::map<std::vector<Index>, std::size_t> known;
      for (Index pp_rank = 0; pp_rank < layout.pp; ++pp_rank) {
        std::vector<Index> contents{pp_rank == 0 ? 1 : 0, pp_rank + 1 == layout.pp ? 1 : 0,
                                    layout.zero_bubble && pp_rank + 2 == layout.pp ? 1 : 0};
        Index held = 0;
        for (Index stage = pp_rank; stage < pipeline.stages(); stage += layout.pp) {
          const auto [first, count] = pipeline.layers_of(stage);
          contents.insert(contents.end(), {count, std::clamp<Index>(model.experts.dense_layers - first, 0, count)});
          held += count;
        }
        const auto [kind, is_new] = known.try_emplace(contents, firsts.size());
        of_pp_rank.push_back(kind->second);
        if (is_new) firsts.push_back(pp_rank);
        if (is_new) layers += held;
      }
    });
  }

  std::vector<std::size_t> of_pp_rank;
  std::vector<Index> firsts;
  // The total layers on the groups' first ranks.
  Index layers = 0;
};

struct Estimate {
  TrainingOptions layout;
  // The rank with the highest peak memory. Only each stage's first rank is tried, since its pieces are the largest.
  Index rank = 0;
  DryReport peak_report;
  double seconds = 0;
  double bubble = 0;
};

// The times of one rank's actions, for `PipelineSchedule::estimate`.
class Timings {
 public:
  Timings(const DryReport& report, const PipelineSize& size)
      : size_(size), passes_(static_cast<std::size_t>(3 * size.virtual_stages * size.micro_batches)) {
    const AxisTraffic boundary = report.over("pp");
    rest_ = report.seconds - boundary.exposed_seconds;
    for (const PassCost& pass : report.passes) {
      passes_[index_of({pass.stage, pass.micro_batch, pass.is_backward, pass.is_weight_gradient})] = pass.seconds;
      rest_ -= pass.seconds;
    }
    exchanges_ = boundary.exposed_seconds;
  }

  double of(const PipelinePass& pass) const { return passes_[index_of(pass)]; }
  // The time of the rank's exchanges with other stages that no pass overlaps.
  double exchanges() const { return exchanges_; }
  // The time outside passes and exchanges: gradient reduction and the optimizer.
  double rest() const { return rest_; }

 private:
  std::size_t index_of(const PipelinePass& pass) const {
    const Index chunk = pass.stage / size_.ranks;
    const Index kind = (pass.is_backward ? 1 : 0) + (pass.is_weight_gradient ? 1 : 0);
    return static_cast<std::size_t>(3 * (chunk * size_.micro_batches + pass.micro_batch) + kind);
  }

  PipelineSize size_;
  std::vector<double> passes_;
  double exchanges_ = 0;
  double rest_ = 0;
};

// Each rank's dry run assumes that its neighbours are always ready; simulating the schedule adds the waiting.
inline Estimate estimate(const Job& job, const TrainingOptions& layout, bool on_threads = true) {
  require_few_passes(job, layout);
  const StageKinds kinds(job.settings, layout);
  const Index stage_ranks = ranks_of(layout) / layout.pp;
  std::vector<DryReport> reports(kinds.firsts.size());
  const auto run = [&](std::size_t i) { reports[i] = second_step(job, layout, kinds.firsts[i] * stage_ranks); };
  if (on_threads) in_parallel(reports.size(), run);
  for (std::size_t i = 0; i < reports.size() && !on_threads; ++i) run(i);

  const PipelineSchedule schedule = layout.schedule();
  Estimate result{layout, 0, reports[0]};
  std::vector<Timings> timings;
  double exchange = 0;
  double rest = 0;
  for (std::size_t i = 0; i < reports.size(); ++i) {
    const Timings& own = timings.emplace_back(reports[i], schedule.size());
    const auto& actions = schedule.actions(kinds.firsts[i]);
    const auto count = std::count_if(actions.begin(), actions.end(), [](const PipelineAction& a) { return !a.run; });
    if (count > 0) exchange = std::max(exchange, own.exchanges() / static_cast<double>(count));
    rest = std::max(rest, own.rest());
    if (reports[i].peak.total() <= result.peak_report.peak.total()) continue;
    result.rank = kinds.firsts[i] * stage_ranks;
    result.peak_report = reports[i];
  }
  const PipelineEstimate simulated = schedule.estimate([&](const PipelineAction& action) {
    if (!action.run) return exchange;
    return timings[kinds.of_pp_rank[static_cast<std::size_t>(action.run.stage % layout.pp)]].of(action.run);
  });
  result.seconds = simulated.time + rest;
  result.bubble = layout.pp > 1 ? simulated.bubble * simulated.time / result.seconds : 0;
  return result;
}

}  // namespace planning
