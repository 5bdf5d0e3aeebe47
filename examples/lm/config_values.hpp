// Reads single values of a config, and refuses those that are out of range.
#pragma once

#include <cmath>
#include <string>

#include "typeshard/io/config.hpp"

namespace lm::config_values {

using typeshard::Index;
using typeshard::JsonConfig;

// Small enough that no product of three sizes overflows.
inline constexpr Index max_size = Index{1} << 20;
inline constexpr Index max_count = Index{1} << 31;
inline constexpr Index max_layers = 4096;

inline Index size(const JsonConfig& value, Index fallback, Index least = 1, Index most = max_size) {
  const auto number = value.as<Index>(fallback);
  if (number >= least && number <= most) return number;
  value.refuse("expected " + std::to_string(least) + " to " + std::to_string(most) +
               (value.is_set() ? "" : ", which the default of " + std::to_string(fallback) + " is not"));
}

inline double positive(const JsonConfig& value) {
  const auto number = value.as<double>();
  if (!std::isfinite(number) || number <= 0) value.refuse("expected a finite number above 0");
  return number;
}

inline double positive(const JsonConfig& value, double fallback) { return value.is_set() ? positive(value) : fallback; }

// Some settings take 0 to mean their default.
inline double positive_unless_zero(const JsonConfig& value, double fallback) {
  return value.as(0.0) == 0 ? fallback : positive(value);
}

inline double fraction(const JsonConfig& value, double fallback) {
  const auto number = value.as(fallback);
  if (std::isnan(number) || number < 0 || number > 1) value.refuse("expected 0 to 1");
  return number;
}

// For a setting that is on by default, and that null turns off.
inline bool on_if_absent(const JsonConfig& value) { return value.as(value.is_absent()); }

inline JsonConfig either(const JsonConfig& first, const JsonConfig& second) { return first.is_set() ? first : second; }

}  // namespace lm::config_values
