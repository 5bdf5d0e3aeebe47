// Reads how a model's makers would decode with it.
#pragma once

#include <filesystem>

#include "settings.hpp"
#include "typeshard/io/config.hpp"

namespace lm {

/// From generation_config.json, or from `config` in a folder without that, as older models have it.
DecodingSettings read_decoding(const std::filesystem::path& folder, const typeshard::JsonConfig& config, Family family);

}  // namespace lm
