// Searches for the fastest layouts that fit: probes order the candidates, and a full dry run confirms each result.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <functional>
#include <limits>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "../support/status_line.hpp"
#include "probe.hpp"

namespace planning {

struct SearchOptions {
  Index ranks = 0;
  Index memory = 0;
  std::size_t wanted = 5;
  TrainingOptions given;
  // Whether the user has set a flag, such as "--tp", which then keeps its value.
  std::function<bool(const std::string&)> is_given;
};

struct SearchResult {
  // Fastest first.
  std::vector<Estimate> fitting;
  // If none fits, the layout that needs the least memory.
  Estimate nearest;
  std::size_t considered = 0;
  std::size_t run = 0;
};

class Search {
 public:
  Search(const Job& job, const SearchOptions& options) : job_(job), options_(options) {}

  SearchResult run() const {
    const std::vector<TrainingOptions> meshes = thinned(all_meshes());
    if (meshes.empty()) {
      throw Error("typeshard: no layout of " + std::to_string(options_.ranks) +
                  " ranks has the axes that were given, a layer for each stage and a row of the batch for each rank "
                  "along dp; change --ranks, --batch or the axes");
    }
    std::vector<Guess> guesses = guesses_on(meshes);

    SearchResult outcome;
    outcome.considered = guesses.size();
    std::stable_sort(guesses.begin(), guesses.end(),
                     [](const Guess& a, const Guess& b) { return a.seconds < b.seconds; });
    try_fastest(guesses, outcome);
    if (!outcome.fitting.empty()) return outcome;
    std::stable_sort(guesses.begin(), guesses.end(), [](const Guess& a, const Guess& b) { return a.bytes < b.bytes; });
    std::vector<TrainingOptions> smallest;
    for (double spent = 0; smallest.size() < std::min(guesses.size(), most_runs) && spent < budget / 4;) {
      spent += effort(smallest.emplace_back(guesses[smallest.size()].layout));
    }
    try_all(smallest, outcome);
    return outcome;
  }

 private:
  // The factor by which a guess may miss the limit or the best time, and its layout still get a dry run.
  static constexpr double slack = 1.15;
  // Bounds the search's time. It is counted in passes through a dense layer, so that it is the same on every machine.
  static constexpr double budget = 100'000;
  static constexpr std::size_t most_runs = 400;
  static constexpr std::size_t most_meshes = 80;
  static constexpr Index most_micro_batches = 2048;
  static constexpr double never = std::numeric_limits<double>::infinity();

  // One mesh: the guesses for its layouts, the layouts that may fit, and its best guessed step time.
  struct MeshCandidate {
    std::vector<Guess> guesses;
    std::vector<TrainingOptions> starts;
    double seconds = never;
  };

  // The sizes to try for an axis: the user's value if `flag` was given, else the divisors of `whole` up to `most`.
  std::vector<Index> sizes(const char* flag, Index given, Index whole, Index most) const {
    std::vector<Index> found;
    const bool is_given = options_.is_given(flag);
    for (Index size = is_given ? given : 1; size <= std::min(is_given ? given : most, whole); ++size) {
      if (whole % size == 0) found.push_back(size);
    }
    return found;
  }

  // Tensor parallelism stays within two hosts, and no rank is left without work. A sequence is cut into more than four
  // parts only if those are long, or if the batch is too small for the ranks.
  std::vector<TrainingOptions> all_meshes() const {
    const Settings& model = job_.settings;
    const TrainingOptions& given = options_.given;
    const Index ranks = options_.ranks;
    std::vector<TrainingOptions> meshes;
    TrainingOptions mesh = given;
    for (const Index pp : sizes("--pp", given.pp, ranks, model.layers)) {
      for (const Index tp :
           sizes("--tp", given.tp, ranks / pp, std::min(model.heads, 2 * job_.hardware.ranks_per_host))) {
        const Index rest = ranks / pp / tp;
        const Index most_cp = std::max({Index{4}, job_.length / 1024, 2 * rest / job_.rows});
        for (const Index cp : sizes("--cp", given.cp, rest, std::min({most_cp, job_.length - 1, Index{64}}))) {
          mesh.pp = pp;
          mesh.tp = tp;
          mesh.cp = cp;
          mesh.dp = rest / cp;
          if (options_.is_given("--dp") ? mesh.dp != given.dp : mesh.dp > job_.rows) continue;
          for (const Index ep :
               sizes("--ep", given.experts.ranks, ranks / pp, std::max<Index>(model.experts.routed, 1))) {
            mesh.experts.ranks = ep;
            meshes.push_back(mesh);
          }
        }
      }
    }
    return meshes;
  }

  // A rank count with many divisors has too many meshes to probe. Those with uneven splits are dropped first.
  std::vector<TrainingOptions> thinned(std::vector<TrainingOptions> meshes) const {
    const Settings& model = job_.settings;
    const auto most = static_cast<std::size_t>(std::min<Index>(1000, 4'000'000 / options_.ranks));
    const std::function<bool(const TrainingOptions&)> flaws[] = {
        [&](const TrainingOptions& mesh) { return model.experts.routed % mesh.experts.ranks != 0; },
        [&](const TrainingOptions& mesh) { return model.heads % mesh.tp != 0; },
        [&](const TrainingOptions& mesh) { return job_.rows % mesh.dp != 0; },
        [&](const TrainingOptions& mesh) { return mesh.tp > job_.hardware.ranks_per_host; },
        [&](const TrainingOptions& mesh) { return mesh.experts.ranks * 16 < model.experts.routed; }};
    for (const auto& is_flawed : flaws) {
      if (meshes.size() > most && !std::all_of(meshes.begin(), meshes.end(), is_flawed))
        std::erase_if(meshes, is_flawed);
    }
    if (meshes.size() <= most) return meshes;
    for (std::size_t i = 0; i < most; ++i) meshes[i] = meshes[i * meshes.size() / most];
    meshes.resize(most);
    return meshes;
  }

  // Descending: from one row a micro-batch for each rank along dp, to the whole batch at once.
  std::vector<Index> micro_batch_counts(const TrainingOptions& mesh) const {
    if (options_.is_given("--micro-batches")) return {mesh.micro_batches};
    std::vector<Index> counts;
    for (Index rows = mesh.dp; counts.empty() || counts.back() > 1; rows *= 2) {
      const Index count = (job_.rows + rows - 1) / rows;
      if (count <= most_micro_batches) counts.push_back(count);
    }
    return counts;
  }

  void with_progress(const char* what, std::size_t count, const std::function<void(std::size_t)>& work) const {
    std::mutex mutex;
    std::size_t done = 0;
    in_parallel(count, [&](std::size_t i) {
      work(i);
      const std::lock_guard lock(mutex);
      const std::string line = "search: " + std::to_string(++done) + "/" + std::to_string(count) + " " + what;
      status_.show(line.c_str(), done == count);
    });
  }

  // Probes every mesh with the settings that need the least activation memory, then the best meshes with all settings.
  std::vector<Guess> guesses_on(const std::vector<TrainingOptions>& meshes) const {
    std::vector<MeshCandidate> candidates(meshes.size());
    with_progress("meshes probed", meshes.size(), [&](std::size_t i) { candidates[i] = probe_first(meshes[i]); });
    std::stable_sort(candidates.begin(), candidates.end(),
                     [](const MeshCandidate& a, const MeshCandidate& b) { return a.seconds < b.seconds; });
    with_progress("meshes probed further", std::min(candidates.size(), most_meshes),
                  [&](std::size_t i) { probe_further(candidates[i]); });
    std::vector<Guess> all;
    for (const MeshCandidate& candidate : candidates)
      all.insert(all.end(), candidate.guesses.begin(), candidate.guesses.end());
    return all;
  }

  MeshCandidate probe_first(const TrainingOptions& mesh) const {
    MeshCandidate candidate;
    TrainingOptions layout = mesh;
    layout.recompute = true;
    layout.micro_batches = micro_batch_counts(mesh)[0];
    for (const bool fsdp : {true, false}) {
      if (mesh.fsdp ? !fsdp : fsdp && mesh.dp == 1) continue;
      layout.fsdp = fsdp;
      const std::size_t first = candidate.guesses.size();
      const bool may_fit = add_guesses(layout, candidate.guesses);
      if (may_fit) candidate.starts.push_back(layout);
      if (candidate.starts.empty()) break;
      double seconds = never;
      for (std::size_t i = first; i < candidate.guesses.size(); ++i)
        seconds = std::min(seconds, candidate.guesses[i].seconds);
      // Larger micro-batches will save some of what FSDP costs.
      candidate.seconds = std::min(candidate.seconds, may_fit ? seconds : std::sqrt(seconds * candidate.seconds));
    }
    return candidate;
  }

  // Probes ever larger micro-batches, until they no longer fit.
  void probe_further(MeshCandidate& candidate) const {
    for (const TrainingOptions& start : candidate.starts) {
      TrainingOptions layout = start;
      bool may_keep = !options_.given.recompute;
      for (const Index micro_batches : micro_batch_counts(start)) {
        layout.micro_batches = micro_batches;
        layout.recompute = true;
        if (micro_batches != start.micro_batches && !add_guesses(layout, candidate.guesses)) break;
        layout.recompute = false;
        may_keep = may_keep && add_guesses(layout, candidate.guesses);
      }
    }
  }

  // Adds a guess for each number of virtual stages and each schedule. Returns whether any of them may fit.
  bool add_guesses(TrainingOptions layout, std::vector<Guess>& guesses) const {
    const Probe probe(job_, layout, (job_.rows + layout.micro_batches - 1) / layout.micro_batches);
    const bool is_free = !options_.is_given("--virtual-stages") && layout.pp > 1;
    const Index most = is_free ? std::min<Index>(job_.settings.layers / layout.pp + 1, 10) : layout.virtual_stages;
    bool may_fit = false;
    for (; layout.virtual_stages <= most; ++layout.virtual_stages) {
      may_fit = guesses.emplace_back(probe.guess(layout)).bytes <= slack * limit() || may_fit;
      if (layout.pp == 1 || options_.is_given("--zero-bubble")) continue;
      TrainingOptions delayed = layout;
      delayed.zero_bubble = true;
      guesses.push_back(probe.guess(delayed));
    }
    return may_fit;
  }

  double limit() const { return static_cast<double>(options_.memory); }

  double effort(const TrainingOptions& layout) const {
    const StageKinds kinds(job_.settings, layout);
    const Index passes = (kinds.layers + 2) * (layout.micro_batches * (needs_whole_first_step(layout) ? 2 : 1) + 3);
    return static_cast<double>(passes) * (job_.settings.experts.routed > 0 ? 3 : 1) *
           static_cast<double>(3 + layout.cp) / 4;
  }

  // Dry-runs layouts in the order of their guessed times, until no remaining one can be among the fastest. Layouts
  // guessed to be slightly over the memory limit get at most half of the budget.
  void try_fastest(const std::vector<Guess>& guesses, SearchResult& outcome) const {
    double spent = 0;
    for (auto next = guesses.begin(); next != guesses.end() && spent < budget && outcome.run < most_runs;) {
      const bool has_enough = outcome.fitting.size() == options_.wanted;
      if (has_enough && next->seconds > slack * outcome.fitting.back().seconds) return;
      const bool has_time = spent < budget / 2 && outcome.run < most_runs / 2;
      std::vector<TrainingOptions> layouts;
      for (; next != guesses.end() && layouts.size() < 4; ++next) {
        if (next->bytes <= limit() * (has_time ? slack : 1)) spent += effort(layouts.emplace_back(next->layout));
      }
      try_all(layouts, outcome);
    }
  }

  void try_all(const std::vector<TrainingOptions>& layouts, SearchResult& outcome) const {
    std::vector<Estimate> results(layouts.size());
    in_parallel(layouts.size(), [&](std::size_t i) { results[i] = estimate(job_, layouts[i], false); });
    std::vector<Estimate>& fitting = outcome.fitting;
    for (const Estimate& result : results) {
      const Index bytes = result.peak_report.peak.total();
      if (outcome.run++ == 0 || bytes < outcome.nearest.peak_report.peak.total()) outcome.nearest = result;
      if (bytes > options_.memory) continue;
      const auto is_slower = [&](const Estimate& other) { return other.seconds > result.seconds; };
      fitting.insert(std::find_if(fitting.begin(), fitting.end(), is_slower), result);
      if (fitting.size() > options_.wanted) fitting.pop_back();
    }
    status_.show(("search: " + std::to_string(outcome.run) + " layouts run").c_str(), false);
  }

  const Job& job_;
  const SearchOptions& options_;
  mutable example::StatusLine status_;
};

}  // namespace planning
