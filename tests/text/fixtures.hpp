// Where the checkpoints and tokenizers of tests/tools/tiny_models.py are.
#pragma once

#include <filesystem>

// The build sets this. Without it, tests run from the project's root.
#ifndef TYPESHARD_FIXTURES
#define TYPESHARD_FIXTURES "tests/models/fixtures"
#endif

namespace text_fixtures {

inline std::filesystem::path folder() { return TYPESHARD_FIXTURES; }

}  // namespace text_fixtures
