// Parses an example's arguments.
#pragma once

#include <CLI/CLI.hpp>
#include <optional>

namespace example {

// Returns the status to exit with, after the help or a complaint has been printed. An unknown flag is the complaint
// even if there are others, since a misspelling is the usual reason that a required one is missing.
inline std::optional<int> parse(CLI::App& app, int argc, char** argv) {
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0 || app.remaining_size() == 0) return app.exit(error);
    return app.exit(CLI::ExtrasError(app.remaining_for_passthrough()));
  }
  return std::nullopt;
}

}  // namespace example
