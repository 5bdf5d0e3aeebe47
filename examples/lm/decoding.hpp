// Reads a model's default decoding settings.
#pragma once

#include <filesystem>

#include "settings.hpp"
#include "typeshard/io/config.hpp"

namespace lm {

/// Reads generation_config.json, or `config` if the folder lacks that file, as older models do.
DecodingSettings read_decoding(const std::filesystem::path& folder, const typeshard::JsonConfig& config, Family family);

}  // namespace lm
