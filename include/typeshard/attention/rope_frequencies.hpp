// The frequencies of rotary position embeddings, rounded at the steps where transformers rounds them.
#pragma once

#include <cstdint>
#include <span>

#include "typeshard/core/index.hpp"

namespace typeshard {

/// Which elements of a head RoPE rotates together: i and i + head_dim / 2, as Llama does, or 2i and 2i + 1.
enum class RopePairs : std::uint8_t { halves, adjacent };

/// How RoPE is scaled over more tokens than a model was first trained on: `rope_type` in a config.
enum class RopeScaling : std::uint8_t { none, linear, llama3, yarn };

/// The names and defaults are those of a config's `rope_parameters`.
struct RopeOptions {
  double theta = 10000;
  RopePairs pairs = RopePairs::halves;
  RopeScaling scaling = RopeScaling::none;
  double factor = 1;
  /// `original_max_position_embeddings`, which llama3 and YaRN need.
  Index original_context = 0;
  /// llama3.
  double low_freq_factor = 1, high_freq_factor = 4;
  /// YaRN.
  double beta_fast = 32, beta_slow = 1;
  bool truncate = true;
  /// YaRN; 0 means not given.
  double attention_factor = 0, mscale = 0, mscale_all_dim = 0;
  /// How many of a head's first elements are rotated; 0 means all.
  Index rotary_dim = 0;
  /// GGUF's `rope_freqs`: none, or what each rotated pair's frequency is divided by. Read only by `rope_rotation`.
  std::span<const float> divisors{};
};

namespace detail {

inline constexpr double two_pi = 6.283185307179586;

inline bool is_positive(double x) { return x > 0 && x < __builtin_huge_val(); }

// Null if the options make sense.
inline const char* rope_problem(const RopeOptions& o) {
  if (!is_positive(o.theta)) return "theta is more than 0";
  if (!is_positive(o.factor)) return "factor is more than 0";
  for (const float divisor : o.divisors) {
    if (!is_positive(divisor)) return "divisors are more than 0";
  }
  if (o.scaling == RopeScaling::none && o.factor != 1) return "factor is 1 unless a scaling is chosen";
  if (o.scaling <= RopeScaling::linear) return nullptr;
  if (o.original_context <= 0) return "original_context is 1 or more for llama3 and YaRN";
  if (o.scaling == RopeScaling::llama3) {
    const bool ascend = is_positive(o.low_freq_factor) && is_positive(o.high_freq_factor - o.low_freq_factor);
    return ascend ? nullptr : "low_freq_factor lies between 0 and high_freq_factor";
  }
  if (o.theta == 1) return "theta is not 1 for YaRN";
  if (!is_positive(o.beta_fast) || !is_positive(o.beta_slow)) return "beta_fast and beta_slow are more than 0";
  const bool are_sizes = o.attention_factor >= 0 && o.mscale >= 0 && o.mscale_all_dim >= 0;
  return are_sizes ? nullptr : "attention_factor, mscale and mscale_all_dim are 0 or more";
}

// Short wavelengths are kept, long ones are stretched, and those between are blended.
inline float llama3_frequency(const RopeOptions& o, float frequency) {
  const auto context = static_cast<double>(o.original_context);
  const auto factor = static_cast<float>(o.factor);
  // PyTorch divides a number by a tensor by multiplying with the reciprocal.
  const float wavelength = 1 / frequency * static_cast<float>(two_pi);
  if (wavelength < static_cast<float>(context / o.high_freq_factor)) return frequency;
  if (wavelength > static_cast<float>(context / o.low_freq_factor)) return frequency / factor;
  const float rotations = 1 / wavelength * static_cast<float>(context);
  const float kept =
      (rotations - static_cast<float>(o.low_freq_factor)) / static_cast<float>(o.high_freq_factor - o.low_freq_factor);
  const float unstretched = kept * frequency;
  return (1 - kept) * frequency / factor + unstretched;
}

// The pair that makes so many rotations in the original context.
inline double yarn_correction_dim(const RopeOptions& o, Index head_dim, double rotations) {
  return static_cast<double>(head_dim) * __builtin_log(static_cast<double>(o.original_context) / (rotations * two_pi)) /
         (2 * __builtin_log(o.theta));
}

inline float yarn_frequency(const RopeOptions& o, Index pair, Index head_dim, float period) {
  double low = yarn_correction_dim(o, head_dim, o.beta_fast);
  double high = yarn_correction_dim(o, head_dim, o.beta_slow);
  low = __builtin_fmax(o.truncate ? __builtin_floor(low) : low, 0);
  high = __builtin_fmin(o.truncate ? __builtin_ceil(high) : high, static_cast<double>(head_dim - 1));
  if (low == high) high += 0.001;
  const float ramp = (static_cast<float>(pair) - static_cast<float>(low)) / static_cast<float>(high - low);
  const float kept = 1 - __builtin_fminf(__builtin_fmaxf(ramp, 0), 1);
  const float stretched = 1 / (static_cast<float>(o.factor) * period) * (1 - kept);
  const float unstretched = 1 / period * kept;
  return stretched + unstretched;
}

// Radians a position. An error in its last place is multiplied by the position, so the roundings matter.
inline float rope_frequency(const RopeOptions& o, Index pair, Index head_dim) {
  const float exponent = static_cast<float>(2 * pair) / static_cast<float>(head_dim);
  const auto period = static_cast<float>(__builtin_pow(static_cast<float>(o.theta), exponent));
  if (o.scaling == RopeScaling::yarn) return yarn_frequency(o, pair, head_dim, period);
  if (o.scaling == RopeScaling::llama3) return llama3_frequency(o, 1 / period);
  return 1 / period / static_cast<float>(o.factor);
}

// What sines and cosines are multiplied by.
inline float rope_attention_factor(const RopeOptions& o) {
  if (o.scaling != RopeScaling::yarn) return 1;
  if (o.attention_factor > 0) return static_cast<float>(o.attention_factor);
  const double growth = o.factor > 1 ? 0.1 * __builtin_log(o.factor) : 0;
  const bool has_ratio = o.mscale > 0 && o.mscale_all_dim > 0;
  return static_cast<float>(has_ratio ? (growth * o.mscale + 1) / (growth * o.mscale_all_dim + 1) : growth + 1);
}

}  // namespace detail
}  // namespace typeshard
