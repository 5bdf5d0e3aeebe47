// The clock for timeouts, which leaves out the time during which the process was stopped.
#pragma once

// The clocks come with <condition_variable>. All of <chrono> would add a twentieth to a small program's build time.
#include <condition_variable>

namespace typeshard::detail {

// No system clock halts for SIGSTOP, a frozen container or a debugger. So callers read the stopwatch at least every
// `interval` seconds, and a longer gap between two readings counts as one interval.
class Stopwatch {
 public:
  // The default suits a loop that polls.
  explicit Stopwatch(double interval = 0.02) : interval_(interval) {}

  double seconds() {
    const auto now = std::chrono::steady_clock::now();
    const double gap = std::chrono::duration<double>(now - last_).count();
    last_ = now;
    return total_ += gap < interval_ ? gap : interval_;
  }

 private:
  double interval_;
  double total_ = 0;
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
};

}  // namespace typeshard::detail
