// The settings of a launch.
#pragma once

#include <cstdlib>

#include "typeshard/core/error.hpp"

namespace typeshard {
namespace detail {

TYPESHARD_COLD inline double timeout_from_environment() {
  const char* text = std::getenv("TYPESHARD_TIMEOUT");
  if (text == nullptr || *text == '\0') return 600;
  char* end = nullptr;
  const double seconds = std::strtod(text, &end);
  if (*end != '\0' || !(seconds > 0)) fail({"TYPESHARD_TIMEOUT is a positive number of seconds, not \"", text, "\""});
  return seconds;
}

TYPESHARD_COLD inline bool check_from_environment() {
  const char* text = std::getenv("TYPESHARD_CHECK");
  if (text == nullptr || *text == '\0') return false;
  if (text[1] != '\0' || (*text != '0' && *text != '1')) fail({"TYPESHARD_CHECK is 0 or 1, not \"", text, "\""});
  return *text == '1';
}

inline constexpr int max_team_size = 1024;

TYPESHARD_COLD inline int threads_from_environment() {
  const char* text = std::getenv("TYPESHARD_THREADS");
  if (text == nullptr || *text == '\0') return 1;
  char* end = nullptr;
  const long threads = std::strtol(text, &end, 10);
  if (*end != '\0' || threads < 1 || threads > max_team_size)
    fail({"TYPESHARD_THREADS is a whole number from 1 to ", max_team_size, ", not \"", text, "\""});
  return static_cast<int>(threads);
}

}  // namespace detail

struct CudaOptions;

/// The last argument of `launch`.
struct LaunchOptions {
  /// Seconds that a rank waits for a peer before every rank fails. Defaults to `TYPESHARD_TIMEOUT`, or 600.
  double timeout = detail::timeout_from_environment();
  /// Makes every operation a collective that verifies that scalars, keys, sizes and replicated data are equal
  /// across ranks. Slow. Defaults to `TYPESHARD_CHECK=1`.
  bool check = detail::check_from_environment();
  /// Settings for a `Cuda` mesh, from <typeshard/cuda.hpp>. Other devices ignore them.
  const CudaOptions* cuda = nullptr;
  /// The threads on which each rank of a `Cpu` mesh computes, from 1 to 1024. Results do not depend on it. Defaults to
  /// `TYPESHARD_THREADS`, or 1.
  int threads = detail::threads_from_environment();
  /// Lets `linear` on a `Cpu` mesh round a float input to bf16, where the weight is bf16 and the processor gains by it.
  /// Sums and results stay floats.
  bool bf16_products = false;
};

namespace detail {

// Caps the timeout at a year, which keeps clocks from overflowing.
inline double checked_timeout(const LaunchOptions& options) {
  if (!(options.timeout > 0)) fail({"LaunchOptions::timeout is a positive number of seconds"});
  return options.timeout < 3.2e7 ? options.timeout : 3.2e7;
}

inline int checked_threads(const LaunchOptions& options) {
  if (options.threads < 1 || options.threads > max_team_size)
    fail({"LaunchOptions::threads is from 1 to ", max_team_size, ", not ", options.threads});
  return options.threads;
}

}  // namespace detail
}  // namespace typeshard
