// Compares the vector functions with the C library in higher precision, on every instruction set that the machine has.
#include "typeshard/backend/cpu/math.hpp"

#include <doctest/doctest.h>

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <numbers>
#include <vector>

namespace {

using namespace typeshard;
using namespace typeshard::detail;
using namespace typeshard::detail::cpu;

enum class Function : std::uint8_t { exp, log, sqrt, tanh, sigmoid, silu, gelu, gelu_tanh };

template <Function F>
struct Apply {
  template <int Bytes, class T>
  TYPESHARD_INLINE static void run(T* values, std::size_t count) {
    constexpr int width = Bytes / sizeof(T);
    for (T* at = values; at < values + count; at += width) {
      const auto x = load<width>(at);
      if constexpr (F == Function::exp) store<width>(at, typeshard::detail::math::exp(x));
      if constexpr (F == Function::log) store<width>(at, typeshard::detail::math::log(x));
      if constexpr (F == Function::sqrt) store<width>(at, typeshard::detail::math::sqrt(x));
      if constexpr (F == Function::tanh) store<width>(at, typeshard::detail::math::tanh(x));
      if constexpr (F == Function::sigmoid) store<width>(at, typeshard::detail::math::sigmoid(x));
      if constexpr (F == Function::silu) store<width>(at, typeshard::detail::math::silu(x));
      if constexpr (F == Function::gelu) store<width>(at, typeshard::detail::math::gelu(x));
      if constexpr (F == Function::gelu_tanh) store<width>(at, typeshard::detail::math::gelu_tanh(x));
    }
  }
};

constexpr double infinity = std::numeric_limits<double>::infinity();

double reference(Function function, double x) {
  if (function >= Function::silu && x == -infinity) return -0.0;
  switch (function) {
    case Function::exp:
      return std::exp(x);
    case Function::log:
      return std::log(x);
    case Function::sqrt:
      return std::sqrt(x);
    case Function::tanh:
      return std::tanh(x);
    case Function::sigmoid:
      return 1 / (1 + std::exp(-x));
    case Function::silu:
      return x / (1 + std::exp(-x));
    case Function::gelu:
      return x * std::erfc(-x / std::numbers::sqrt2) / 2;
    // (1 + tanh u) / 2, written so that it does not cancel.
    default:
      return x / (1 + std::exp(-2 * std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
  }
}

// Special values, a sweep of all encodings, and a finer one over the range in which the functions bend or run out.
std::vector<float> arguments() {
  using Limits = std::numeric_limits<float>;
  std::vector<float> values;
  for (const float x : {0.0F, 1.0F, Limits::denorm_min(), Limits::min(), Limits::max(), Limits::infinity(),
                        Limits::quiet_NaN(), 88.72283F, 88.72284F, 103.97F, 103.98F}) {
    values.insert(values.end(), {x, -x});
  }
  for (std::uint32_t i = 0; i < 65536; ++i) values.push_back(float_of(i * 65521U));
  for (int i = -32768; i < 32768; ++i) values.push_back(static_cast<float>(i) * 0.003817F);
  values.resize((values.size() + 15) / 16 * 16);
  return values;
}

// In units of the last place of a float. A wrong sign, NaN or infinity is infinitely far off.
double error_in_ulp(double actual, double exact) {
  if (std::isnan(exact) || std::isnan(actual)) return std::isnan(exact) == std::isnan(actual) ? 0 : infinity;
  if (std::signbit(actual) != std::signbit(exact)) return infinity;
  if (actual == exact || (std::isinf(actual) && std::abs(exact) >= 0x1.ffffffp127)) return 0;
  if (std::isinf(exact)) return infinity;
  return std::abs(actual - exact) / std::ldexp(1.0, std::ilogb(std::fmax(std::abs(exact), 0x1p-126)) - 23);
}

template <class T>
void check_results(Function function, const std::vector<float>& x, const std::vector<T>& y, double most_ulp) {
  double worst = 0;
  float worst_argument = 0;
  for (std::size_t i = 0; i < x.size(); ++i) {
    double error = error_in_ulp(y[i], reference(function, x[i]));
    // gelu_tanh magnifies the rounding of its cubic by the size of that cubic.
    if (function == Function::gelu_tanh && x[i] < -2 && x[i] > -12) error /= std::pow(x[i] / -2, 2.5);
    if (error <= worst) continue;
    worst = error;
    worst_argument = x[i];
  }
  CAPTURE(worst_argument);
  CHECK(worst <= most_ulp);
}

template <Function F>
void check(double most_ulp) {
  const std::vector<float> x = arguments();
  for (int level = 0; level <= static_cast<int>(machine_isa()); ++level) {
    const auto isa = static_cast<Isa>(level);
    CAPTURE(isa);
    std::vector<float> floats = x;
    dispatch_on<Apply<F>>(isa, floats.data(), floats.size());
    check_results(F, x, floats, most_ulp);
    std::vector<double> doubles(x.begin(), x.end());
    dispatch_on<Apply<F>>(isa, doubles.data(), doubles.size());
    check_results(F, x, doubles, 1e-5);
  }
}

}  // namespace

TEST_CASE("vexp") { check<Function::exp>(1.5); }
TEST_CASE("vlog") { check<Function::log>(1.5); }
TEST_CASE("vsqrt") { check<Function::sqrt>(0.5); }
TEST_CASE("vtanh") { check<Function::tanh>(3); }
TEST_CASE("vsigmoid") { check<Function::sigmoid>(4); }
TEST_CASE("vsilu") { check<Function::silu>(4); }
TEST_CASE("vgelu") { check<Function::gelu>(7); }
TEST_CASE("vgelu_tanh") { check<Function::gelu_tanh>(8); }
