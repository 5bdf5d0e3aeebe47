// The options that choose what an example runs on.
#pragma once

#include <CLI/CLI.hpp>
#include <string>

#include "launch.hpp"

namespace example {

inline void add_device_option(CLI::App& app, std::string& device) {
  app.add_option("--device", device, "What the ranks compute on")
      ->check(CLI::IsMember({"cpu", "cuda"}))
      ->capture_default_str();
}

inline void add_threads_option(CLI::App& app, typeshard::LaunchOptions& options) {
  app.add_option("--threads", options.threads, "Of each rank on the CPU; TYPESHARD_THREADS, or 1")
      ->check(CLI::Range(1, 1024));
}

}  // namespace example
