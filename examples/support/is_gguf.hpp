// Tells a GGUF file from a model's folder and its files.
#pragma once

#include <filesystem>
#include <system_error>

#include "typeshard/io/file.hpp"

namespace example {

// By its name, or by its first bytes, since caches name files after their hashes.
inline bool is_gguf(const std::filesystem::path& path) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored)) return false;
  const typeshard::detail::InputFile file(path.string());
  return path.extension() == ".gguf" || (file.size() >= 4 && file.read_text(0, 4) == "GGUF");
}

}  // namespace example
