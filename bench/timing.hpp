// Times rivals in turn and takes medians, so that a machine whose speed drifts treats them alike.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

namespace bench {

using Work = std::function<void()>;

struct Schedule {
  int rounds = 21;
  /// A turn repeats its work for about this long, which hides the cost of reading the clock.
  double seconds_per_turn = 0.01;
};

inline double seconds_per_call(const Work& work, std::int64_t calls) {
  const auto start = std::chrono::steady_clock::now();
  for (std::int64_t call = 0; call < calls; ++call) work();
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  return elapsed.count() / static_cast<double>(calls);
}

inline double median(std::vector<double> samples) {
  std::sort(samples.begin(), samples.end());
  return (samples[(samples.size() - 1) / 2] + samples[samples.size() / 2]) / 2;
}

/// How many calls of `work` last at least `seconds`.
inline std::int64_t calls_to_fill(const Work& work, double seconds) {
  work();
  std::int64_t calls = 1;
  while (seconds_per_call(work, calls) * static_cast<double>(calls) < seconds) calls *= 2;
  return calls;
}

/// The median time of one call of each side, in seconds, when a turn of side `i` is `calls[i]` calls. Ranks that
/// time a collective need this form, since they must all make the same calls.
inline std::vector<double> median_seconds(const std::vector<Work>& sides, const std::vector<std::int64_t>& calls,
                                          int rounds) {
  std::vector<std::vector<double>> samples(sides.size());
  for (int round = 0; round < rounds; ++round) {
    for (std::size_t side = 0; side < sides.size(); ++side) {
      sides[side]();  // Takes the caches back from the side before.
      samples[side].push_back(seconds_per_call(sides[side], calls[side]));
    }
  }
  std::vector<double> medians(sides.size());
  std::transform(samples.begin(), samples.end(), medians.begin(), median);
  return medians;
}

/// The median time of one call of each side, in seconds.
inline std::vector<double> median_seconds(const std::vector<Work>& sides, Schedule schedule = {}) {
  std::vector<std::int64_t> calls(sides.size());
  std::transform(sides.begin(), sides.end(), calls.begin(),
                 [&](const Work& side) { return calls_to_fill(side, schedule.seconds_per_turn); });
  return median_seconds(sides, calls, schedule.rounds);
}

}  // namespace bench
