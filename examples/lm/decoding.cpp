// Reads transformers' GenerationConfig: applies the supported settings, and rejects the others.
#include "decoding.hpp"

#include <algorithm>
#include <initializer_list>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "config_values.hpp"

namespace lm {
namespace {

using namespace config_values;

constexpr const char* unsupported_decoding = "this way of decoding is not supported; remove the setting";

// An id beyond the vocabulary is kept: it is never sampled, and small test models often inherit one.
std::vector<Index> read_end_tokens(const JsonConfig& value) {
  std::vector<Index> tokens;
  const auto add = [&](const JsonConfig& token) { tokens.push_back(token.as<Index>()); };
  if (value.is_list()) {
    value.for_each_item(add);
  } else if (value.is_set()) {
    add(value);
  }
  return tokens;
}

// Rejects each setting unless it has the paired value, at which it has no effect.
void require_neutral(const JsonConfig& given, std::initializer_list<std::pair<const char*, double>> settings) {
  for (const auto& [key, neutral] : settings) {
    if (given.get(key, neutral) != neutral) given[key].refuse(unsupported_decoding);
  }
}

void read_sampling(const JsonConfig& given, DecodingSettings& decoding) try {
  decoding.sample = given.get("do_sample", false);
  decoding.temperature = positive_unless_zero(given["temperature"], 1);
  // Some files have vLLM's -1 for no limit. 50 is the default of transformers.
  decoding.top_k = std::max<Index>(size(given["top_k"], decoding.sample ? 50 : 0, -1, max_count), 0);
  decoding.top_p = fraction(given["top_p"], 1);
  require_neutral(given, {{"min_p", 0}, {"typical_p", 1}, {"epsilon_cutoff", 0}, {"eta_cutoff", 0}});
  if (given["top_h"].is_set()) given["top_h"].refuse(unsupported_decoding);
} catch (const typeshard::Error& error) {
  decoding.sampling_refusal = error.what();
}

void read_search(const JsonConfig& given, DecodingSettings& decoding) try {
  decoding.repetition_penalty = positive(given["repetition_penalty"], 1);
  decoding.max_new_tokens = size(given["max_new_tokens"], 0, 0, max_count);
  decoding.max_length = size(given["max_length"], 0, 0, max_count);
  // Older versions of transformers wrote their default into every config.
  if (decoding.max_length == 20 || decoding.max_new_tokens > 0) decoding.max_length = 0;
  require_neutral(given, {{"num_beams", 1},
                          {"num_return_sequences", 1},
                          {"no_repeat_ngram_size", 0},
                          {"min_length", 0},
                          {"min_new_tokens", 0},
                          {"penalty_alpha", 0},
                          {"guidance_scale", 1},
                          {"encoder_repetition_penalty", 1},
                          {"encoder_no_repeat_ngram_size", 0}});
  for (const char* key : {"bad_words_ids", "force_words_ids", "constraints", "suppress_tokens", "begin_suppress_tokens",
                          "sequence_bias", "forced_bos_token_id", "forced_eos_token_id", "max_time",
                          "exponential_decay_length_penalty", "stop_strings", "watermarking_config", "dola_layers"}) {
    if (!given[key].is_empty()) given[key].refuse(unsupported_decoding);
  }
  for (const char* key : {"token_healing", "force_bos_token_to_be_generated"}) {
    if (given.get(key, false)) given[key].refuse(unsupported_decoding);
  }
  const JsonConfig cache = given["cache_implementation"];
  if (cache.as<std::string>("") == "quantized") cache.refuse(unsupported_decoding);
} catch (const typeshard::Error& error) {
  decoding.refusal = error.what();
}

}  // namespace

DecodingSettings read_decoding(const std::filesystem::path& folder, const JsonConfig& config, Family family) {
  std::error_code ignored;
  const std::filesystem::path file = folder / "generation_config.json";
  const JsonConfig given = std::filesystem::exists(file, ignored) ? JsonConfig(file) : config;
  DecodingSettings decoding;
  read_sampling(given, decoding);
  read_search(given, decoding);
  const JsonConfig end = either(given["eos_token_id"], config["eos_token_id"]);
  decoding.end_tokens = read_end_tokens(end);
  if (end.is_absent()) {
    if (family == Family::gpt2) decoding.end_tokens.push_back(50256);
    if (family == Family::llama) decoding.end_tokens.push_back(2);
    if (family == Family::deepseek_v3) decoding.end_tokens.push_back(1);
  }
  return decoding;
}

}  // namespace lm
