// What the examples that read their command line with CLI11 share.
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

}  // namespace example
