// Parses an example's arguments.
#pragma once

#include <CLI/CLI.hpp>
#include <optional>

namespace example {

// Returns the exit status if the help or an error has been printed. An unknown flag is reported before other errors,
// since a misspelling is the usual reason that a required flag is missing.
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
