// The tokens that `generate` starts from, and the file for their logits.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "settings.hpp"

namespace lm {

/// Refuses an id that the model lacks. `origin` names where the ids come from.
void require_in_vocabulary(const std::vector<Index>& ids, const Settings& model, const std::string& origin);

/// Also refuses a prompt that is empty, or longer than the model's context.
void require_prompt(const std::vector<Index>& ids, const Settings& model);

/// Refuses a safetensors file with other tensors, such as the model's own.
void require_replaceable_by_logits(const std::filesystem::path& file);

/// As safetensors, with `logits` [tokens, vocabulary].
void save_logits(const std::filesystem::path& file, const std::vector<float>& logits, const Settings& model);

}  // namespace lm
