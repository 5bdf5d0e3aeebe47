// Prints dry_run's results, with exact counts kept separate from estimates.
#pragma once

#include <cmath>
#include <cstdio>
#include <string>
#include <utility>

#include "search.hpp"

namespace planning {

inline std::string with_unit(double value, double base, std::initializer_list<const char*> units) {
  const auto* unit = units.begin();
  for (; std::abs(value) >= base && unit + 1 != units.end(); ++unit) value /= base;
  char text[64];
  std::snprintf(text, sizeof text, "%.*f %s", unit == units.begin() && value == std::floor(value) ? 0 : 2, value,
                *unit);
  return text;
}

inline std::string in_bytes(Index bytes) {
  return with_unit(static_cast<double>(bytes), 1024, {"B", "KiB", "MiB", "GiB", "TiB", "PiB"});
}

inline std::string in_seconds(double seconds) { return with_unit(seconds * 1e6, 1000, {"us", "ms", "s"}); }

// The layout as finetune's flags.
inline std::string flags_of(const TrainingOptions& layout) {
  const std::pair<const char*, Index> counts[] = {{"pp", layout.pp},
                                                  {"dp", layout.dp},
                                                  {"cp", layout.cp},
                                                  {"tp", layout.tp},
                                                  {"ep", layout.experts.ranks},
                                                  {"virtual-stages", layout.virtual_stages}};
  std::string flags;
  for (const auto& [name, count] : counts) {
    if (count > 1) flags += std::string("--") + name + " " + std::to_string(count) + " ";
  }
  flags += "--micro-batches " + std::to_string(layout.pipeline_size().micro_batches);
  return flags + (layout.zero_bubble ? " --zero-bubble" : "") + (layout.fsdp ? " --fsdp" : "") +
         (layout.recompute ? " --recompute" : "") + (layout.bf16 ? " --bf16" : "");
}

inline void print_job(const Job& job, Index ranks) {
  std::printf("%s layers on %s %s; a batch of %s sequences of %s tokens\n", std::to_string(job.settings.layers).c_str(),
              std::to_string(ranks).c_str(), job.hardware.is_gpu ? "GPUs" : "CPU cores",
              std::to_string(job.rows).c_str(), std::to_string(job.length).c_str());
  if (job.length > job.settings.max_positions) {
    std::printf("note: finetune refuses this length until config.json allows more than %s positions\n",
                std::to_string(job.settings.max_positions).c_str());
  }
  if (job.settings.experts.routed > 0) {
    std::puts("Routing is assumed even: every expert gets as many tokens. Uneven routing takes more memory and time.");
  }
}

inline void print_rates(const Hardware& h) {
  std::printf("Estimates assume, for each rank, %g TFLOP/s, %g GB/s to its memory and %g us a kernel;\n",
              h.flops_per_second / 1e12, h.memory_bytes_per_second / 1e9, h.kernel_latency * 1e6);
  std::printf("%g GB/s and %g us within a host of %s, and %g GB/s and %g us between hosts.\n",
              h.within_host.bytes_per_second / 1e9, h.within_host.latency * 1e6,
              std::to_string(h.ranks_per_host).c_str(), h.between_hosts.bytes_per_second / 1e9,
              h.between_hosts.latency * 1e6);
}

inline void print_rank(const DryReport& report) {
  const PeakMemory& peak = report.peak;
  const std::pair<const char*, Index> kinds[] = {{"parameters", peak.parameters},
                                                 {"gathered parameters", peak.gathered_parameters},
                                                 {"gradients", peak.gradients},
                                                 {"optimizer state", peak.optimizer_state},
                                                 {"activations", peak.activations},
                                                 {"workspace", peak.workspace},
                                                 {"total", peak.total()}};
  std::printf("\n%-22s %14s %18s\n", "Peak memory", "", "bytes");
  for (const auto& [name, bytes] : kinds) {
    std::printf("  %-20s %14s %18s\n", name, in_bytes(bytes).c_str(), std::to_string(bytes).c_str());
  }
  std::printf("\n%-22s %11s %12s %18s %15s %11s\n", "Traffic of a step", "collectives", "received", "bytes",
              "estimated time", "not hidden");
  AxisTraffic total{"total"};
  const auto print = [](const AxisTraffic& axis) {
    std::printf("  %-20s %11s %12s %18s %15s %11s\n", axis.axes.c_str(), std::to_string(axis.collectives).c_str(),
                in_bytes(axis.bytes_received).c_str(), std::to_string(axis.bytes_received).c_str(),
                in_seconds(axis.seconds).c_str(), in_seconds(axis.exposed_seconds).c_str());
  };
  for (const AxisTraffic& axis : report.traffic) {
    print(axis);
    total.collectives += axis.collectives;
    total.bytes_received += axis.bytes_received;
    total.seconds += axis.seconds;
    total.exposed_seconds += axis.exposed_seconds;
  }
  print(total);
  std::printf("\nFLOPs of a step        %.4e\nEstimated kernel time  %s\n", report.flops,
              in_seconds(report.compute_seconds).c_str());
}

inline double tokens_per_second(const Job& job, const Estimate& found) {
  return static_cast<double>(job.rows) * static_cast<double>(job.length) / found.seconds;
}

inline void print_step(const Job& job, const Estimate& found) {
  std::printf("\nEstimated step time        %s (%.0f tokens/s)\n", in_seconds(found.seconds).c_str(),
              tokens_per_second(job, found));
  std::printf("Estimated pipeline bubble  %.1f%% of the step\n", 100 * found.bubble);
}

inline void print_fit(const Estimate& found, Index memory) {
  const Index over = found.peak_report.peak.total() - memory;
  std::printf("It %s %s by %s: rank %s needs %s.\n", over > 0 ? "misses" : "fits in", in_bytes(memory).c_str(),
              in_bytes(std::abs(over)).c_str(), std::to_string(found.rank).c_str(),
              in_bytes(found.peak_report.peak.total()).c_str());
}

inline void print_search_result(const Job& job, const SearchResult& outcome, Index memory) {
  std::printf("Weighed %zu layouts, and gave %zu of them a whole dry run.\n\n", outcome.considered, outcome.run);
  if (outcome.fitting.empty()) {
    std::printf("No layout fits. The one that needs the least memory is\n  %s\n",
                flags_of(outcome.nearest.layout).c_str());
    return print_fit(outcome.nearest, memory);
  }
  std::printf("The fastest that fit in %s, by estimate:\n%11s %10s %7s %12s  %s\n", in_bytes(memory).c_str(),
              "step time", "tokens/s", "bubble", "peak memory", "layout");
  for (const Estimate& found : outcome.fitting) {
    std::printf("%11s %10.0f %6.1f%% %12s  %s\n", in_seconds(found.seconds).c_str(), tokens_per_second(job, found),
                100 * found.bubble, in_bytes(found.peak_report.peak.total()).c_str(), flags_of(found.layout).c_str());
  }
}

}  // namespace planning
