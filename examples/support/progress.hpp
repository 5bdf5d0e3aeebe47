// Prints a training run's losses, speed and remaining time.
#pragma once

#include <cstdio>

#include "interrupts.hpp"
#include "status_line.hpp"
#include "typeshard/core/index.hpp"

namespace example {

using typeshard::Index;

class ProgressLine {
 public:
  // The run has done `first` of its `last` steps already. Give `is_shown` as true on one rank.
  ProgressLine(Index first, Index last, bool is_shown) : first_(first), last_(last), is_shown_(is_shown) {}

  // Prints `step 1 loss 5.500900` on standard output, and updates the status line. `tokens` counts this step's.
  void report(Index step, double loss, Index tokens) {
    if (!is_shown_ || !wait_for_reader(stdout)) return;
    status_.clear();
    std::printf("step %lld loss %.6f\n", static_cast<long long>(step), loss);
    std::fflush(stdout);

    tokens_ += tokens;
    const double seconds = status_.seconds();
    const auto left = static_cast<long long>(seconds / double(step - first_) * double(last_ - step));
    char line[160];
    std::snprintf(line, sizeof line, "step %lld/%lld  loss %.4f  %.0f tokens/s  %lld:%02lld:%02lld left",
                  static_cast<long long>(step), static_cast<long long>(last_), loss, double(tokens_) / seconds,
                  left / 3600, left / 60 % 60, left % 60);
    status_.show(line, step >= last_);
  }

 private:
  Index first_;
  Index last_;
  bool is_shown_;
  Index tokens_ = 0;
  StatusLine status_;
};

}  // namespace example
