// The folder that `finetune` writes: a model that transformers loads, and inside it the checkpoint to resume from.
#pragma once

#include <filesystem>
#include <string>

namespace lm {

inline std::filesystem::path checkpoint_in(const std::filesystem::path& output) { return output / "checkpoint"; }

/// The checkpoint of `folder`, which is an output folder or that checkpoint itself.
std::filesystem::path find_checkpoint(const std::filesystem::path& folder);

/// Makes the folder, and refuses one that cannot be written, or that holds the model that training starts from.
void prepare_output(const std::filesystem::path& output, const std::filesystem::path& model, bool is_resumed_from);

/// A name in the working folder that nothing has yet.
std::filesystem::path unused_output();

/// Gives `output` the model's config, with the weights' new `dtype`, and its decoding and tokenizer files.
void write_settings(const std::filesystem::path& output, const std::filesystem::path& model, const std::string& dtype);

}  // namespace lm
