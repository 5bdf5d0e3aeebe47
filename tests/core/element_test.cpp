// The 16-bit types, against the definition of rounding to the nearest even.
#include "typeshard/core/element.hpp"

#include <doctest/doctest.h>

#include <cmath>
#include <cstdint>
#include <limits>

namespace {

using namespace typeshard;

template <class T>
T with_bits(int bits) {
  T value;
  value.bits = static_cast<std::uint16_t>(bits);
  return value;
}

}  // namespace

TEST_CASE_TEMPLATE("every 16-bit value decodes by its format, and doubles round to it once, ties to even", T, bf16,
                   f16) {
  constexpr int fraction_bits = std::same_as<T, bf16> ? 7 : 10;
  constexpr int bias = std::same_as<T, bf16> ? 127 : 15;
  constexpr int infinity = (2 * bias + 1) << fraction_bits;
  const auto exact = [&](int bits) {
    const int exponent = bits >> fraction_bits;
    const int fraction = bits % (1 << fraction_bits) + (exponent > 0 ? 1 << fraction_bits : 0);
    return std::ldexp(fraction, (exponent > 0 ? exponent : 1) - bias - fraction_bits);
  };
  int wrong = 0;
  for (int bits = 0; bits < infinity; ++bits) {
    const double tie = (exact(bits) + exact(bits + 1)) / 2;
    wrong += static_cast<double>(with_bits<T>(bits)) != exact(bits);
    wrong += T(-exact(bits)).bits != (bits | 0x8000);
    wrong += T(tie).bits != bits + bits % 2;
    wrong += T(std::nextafter(tie, 0.0)).bits != bits;
    wrong += T(std::nextafter(tie, 1e300)).bits != bits + 1;
  }
  CHECK(wrong == 0);
  CHECK(std::isinf(float{T(1e300)}));
  CHECK(std::isnan(float{T(std::numeric_limits<float>::signaling_NaN())}));
}

TEST_CASE("conversion to an integer is defined for every value") {
  CHECK(detail::convert<std::int32_t>(-2.9F) == -2);
  CHECK(detail::convert<std::int32_t>(3e9F) == INT32_MAX);
  CHECK(detail::convert<std::int64_t>(-1e300) == INT64_MIN);
  CHECK(detail::convert<std::uint32_t>(-5.0) == 0);
  CHECK(detail::convert<std::int32_t>(std::nan("")) == 0);
}
