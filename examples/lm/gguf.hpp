// Reads a GGUF file of the architecture llama, qwen2 or qwen3 as if it were a Hugging Face checkpoint.
#pragma once

#include <filesystem>

#include "settings.hpp"
#include "typeshard/io/tensor_file.hpp"

namespace lm {

/// From the metadata, and from which tensors there are. A key of the architecture that is not honoured is refused.
Settings read_gguf_settings(const std::filesystem::path& path);

/// The model's tensors under the names of a Hugging Face checkpoint. Throws, in the file's own names, if one is
/// missing, has another shape than `model` gives it, or is no part of the model.
typeshard::TensorFile open_gguf_weights(const std::filesystem::path& path, const Settings& model);

}  // namespace lm
