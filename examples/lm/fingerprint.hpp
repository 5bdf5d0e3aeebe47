// Fingerprints that tell apart models of the same shapes; checkpoints store them, so their formats must not change.
#pragma once

#include <filesystem>
#include <string>
#include <typeshard/safetensors.hpp>

#include "group.hpp"

namespace lm {

/// A checksum of every tensor's name, type, shape and bytes, however they are divided among files. Collective: ranks
/// that see the same files each read a part.
std::string weights_fingerprint(const typeshard::TensorFile& files, const Group& ranks);

/// The keys of config.json that can change what training computes, as a JSON object.
std::string config_fingerprint(const std::filesystem::path& folder);

}  // namespace lm
