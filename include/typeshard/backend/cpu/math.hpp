// Elementary functions and activations on vectors: a few ulp for float, the C library lane by lane for double.
#pragma once

#include <concepts>
#include <cstdint>

#include "typeshard/backend/cpu/fold.hpp"

namespace typeshard::detail::cpu {

template <class V>
concept FloatVector = Vector<V> && std::same_as<Lane<V>, float>;

template <FloatVector V>
using BitsOf = Vec<std::uint32_t, lanes<V>>;
template <FloatVector V>
using IntsOf = Vec<std::int32_t, lanes<V>>;

template <FloatVector V>
TYPESHARD_INLINE V vabs(const V& x) {
  return same_bits<V>(same_bits<BitsOf<V>>(x) & 0x7fffffffU);
}

// `magnitude`, made negative where `x` is, -0 included.
template <FloatVector V>
TYPESHARD_INLINE V with_sign_of(const V& x, const V& magnitude) {
  return same_bits<V>(same_bits<BitsOf<V>>(magnitude) | (same_bits<BitsOf<V>>(x) & 0x80000000U));
}

// Both let NaN through.
template <FloatVector V>
TYPESHARD_INLINE V at_most(float limit, const V& x) {
  return limit < x ? broadcast<lanes<V>>(limit) : x;
}
template <FloatVector V>
TYPESHARD_INLINE V at_least(float limit, const V& x) {
  return limit > x ? broadcast<lanes<V>>(limit) : x;
}

// Coefficients go from the constant upwards.
template <FloatVector V, std::same_as<float>... Higher>
TYPESHARD_INLINE V polynomial([[maybe_unused]] const V& x, float constant, Higher... higher) {
  if constexpr (sizeof...(Higher) == 0) {
    return broadcast<lanes<V>>(constant);
  } else {
    return polynomial(x, higher...) * x + constant;
  }
}

// ln 2 in two parts, of which the first is short enough for its small multiples to be exact.
inline constexpr float ln2_high = 0x1.62e4p-1F;
inline constexpr float ln2_low = 0x1.7f7d1cp-20F;

// Splits e^(x + extra) into (1 + result) * 2^power, for |x| < 170. `extra` holds digits that x has no room for.
template <FloatVector V>
TYPESHARD_INLINE V split_exp(const V& x, const V& extra, IntsOf<V>& power) {
  // Floats of this size are whole numbers, so adding it rounds, and leaves the integer in the low bits.
  constexpr float rounder = 0x1.8p23F;
  power = same_bits<IntsOf<V>>(same_bits<BitsOf<V>>((x + extra) * 1.44269504F + rounder) - bits_of(rounder));
  const V n = __builtin_convertvector(power, V);
  const V r = (x - n * ln2_high + extra) - n * ln2_low;
  return r * r * polynomial(r, 1.0F / 2, 1.0F / 6, 1.0F / 24, 1.0F / 120, 1.0F / 720, 1.0F / 5040) + r;
}

// Adding -0 changes nothing, so compilers drop the two additions.
template <FloatVector V>
TYPESHARD_INLINE V split_exp(const V& x, IntsOf<V>& power) {
  return split_exp(x, -V{}, power);
}

template <FloatVector V>
TYPESHARD_INLINE V power_of_two(const IntsOf<V>& power) {
  return same_bits<V>((same_bits<BitsOf<V>>(power) + 127U) << 23U);
}

// In two steps, since the product may be a float when 2^power is not.
template <FloatVector V>
TYPESHARD_INLINE V times_power_of_two(const V& x, const IntsOf<V>& power) {
  const IntsOf<V> half = power >> 1;
  return x * power_of_two<V>(half) * power_of_two<V>(power - half);
}

template <FloatVector V>
TYPESHARD_INLINE V vexp(const V& x) {
  IntsOf<V> power;
  const V fraction = split_exp(at_least(-110.0F, at_most(90.0F, x)), power);
  return times_power_of_two(fraction + 1.0F, power);
}

template <FloatVector V>
TYPESHARD_INLINE V vlog(const V& x) {
  constexpr int width = lanes<V>;
  constexpr std::uint32_t root_half = bits_of(0.70710678F);
  // x = (1 + f) * 2^n, with 1 + f between the roots of 1/2 and 2.
  const auto offset = same_bits<BitsOf<V>>(x < 0x1p-126F ? x * 0x1p23F : x) - root_half;
  const V exponent = __builtin_convertvector(same_bits<IntsOf<V>>(offset) >> 23, V);
  const V n = x < 0x1p-126F ? exponent - 23.0F : exponent;
  const V f = same_bits<V>((offset & 0x7fffffU) + root_half) - 1.0F;
  // ln(1 + f) = 2 atanh(s), whose first term is 2s = f - sf.
  const V s = f / (f + 2.0F);
  const V rest = s * s * polynomial(s * s, 2.0F / 3, 2.0F / 5, 2.0F / 7, 2.0F / 9);
  V result = n * ln2_high + (f - (s * (f - rest) - n * ln2_low));
  result = x < highest<float> ? result : x;
  result = x == 0.0F ? broadcast<width>(lowest<float>) : result;
  return x < 0.0F ? broadcast<width>(__builtin_nanf("")) : result;
}

// The scalar builtin may set errno, which keeps compilers from vectorising it.
template <FloatVector V>
TYPESHARD_INLINE void take_root(V& x) {
  for (int i = 0; i < lanes<V>; ++i) x[i] = __builtin_sqrtf(x[i]);
}
#if defined(__x86_64__)
#ifdef __AVX__
inline void take_root(Vec<float, 4>& x) { asm("vsqrtps %0, %0" : "+x"(x)); }
#else
inline void take_root(Vec<float, 4>& x) { asm("sqrtps %0, %0" : "+x"(x)); }
#endif
TYPESHARD_AVX2 inline void take_root(Vec<float, 8>& x) { asm("vsqrtps %0, %0" : "+x"(x)); }
TYPESHARD_AVX512 inline void take_root(Vec<float, 16>& x) { asm("vsqrtps %0, %0" : "+v"(x)); }
#elif defined(__aarch64__)
inline void take_root(Vec<float, 4>& x) { asm("fsqrt %0.4s, %0.4s" : "+w"(x)); }
#endif

template <FloatVector V>
TYPESHARD_INLINE V vsqrt(const V& x) {
  V root = x;
  take_root(root);
  return root;
}

template <FloatVector V>
TYPESHARD_INLINE V vtanh(const V& x) {
  IntsOf<V> power;
  const V fraction = split_exp(at_most(20.0F, vabs(x) * 2.0F), power);
  const V scale = power_of_two<V>(power);
  const V exp_minus_one = fraction * scale + (scale - 1.0F);
  return with_sign_of(x, exp_minus_one / (exp_minus_one + 2.0F));
}

// value * sigmoid(gate). The power of two comes last, so that a sigmoid too small for a float loses no digits.
template <FloatVector V>
TYPESHARD_INLINE V gated(const V& value, const V& gate) {
  IntsOf<V> power;
  const V mantissa = split_exp(at_least(-120.0F, -vabs(gate)), power) + 1.0F;
  const V quotient = value / (times_power_of_two(mantissa, power) + 1.0F);
  return gate < 0.0F ? times_power_of_two(quotient * mantissa, power) : quotient;
}

template <FloatVector V>
TYPESHARD_INLINE V vsigmoid(const V& x) {
  return gated(broadcast<lanes<V>>(1.0F), x);
}

// The activations give their limit, -0, at -infinity.
template <FloatVector V>
TYPESHARD_INLINE V vsilu(const V& x) {
  return gated(at_least(-120.0F, x), x);
}

// Below -2 the rounding of the cubic shows: the error grows to 2e-5 of the value, which by then is near 1e-37.
template <FloatVector V>
TYPESHARD_INLINE V vgelu_tanh(const V& x) {
  return gated(at_least(-120.0F, x), x * (x * x * 0.0713548163F + 1.59576912F));
}

// factor times Q(a), the upper tail of the normal distribution, for a from 0 to 15.
template <FloatVector V>
TYPESHARD_INLINE V times_tail(const V& factor, const V& a) {
  // A least-squares fit of Q(a) e^(a^2 / 2) / t at Chebyshev nodes, good to 1e-8.
  const V t = 4.0F / (a + 4.0F);
  const V fit = polynomial(t - 0.5F, 0.188821286F, 0.303948283F, 0.387136966F, 0.37304759F, 0.241611063F, 0.0601871088F,
                           -0.0561147779F, -0.0501915403F, 0.0109073026F, 0.0174867567F);
  // The square of the leading 12 bits is exact; the exponential would magnify any rounding of it.
  const V lead = same_bits<V>(same_bits<BitsOf<V>>(a) & 0xfffff000U);
  IntsOf<V> power;
  const V fraction = split_exp(lead * lead * -0.5F, (lead - a) * (lead + a) * 0.5F, power);
  const V ratio = t * fit;
  return times_power_of_two(factor * (ratio * fraction + ratio), power);
}

template <FloatVector V>
TYPESHARD_INLINE V vgelu(const V& x) {
  const V a = at_most(15.0F, vabs(x));
  return with_sign_of(x, at_least(0.0F, x) - times_tail(a, a));
}

// Near 0, where 1 - 2 Q would cancel, Taylor's series.
template <FloatVector V>
TYPESHARD_INLINE V verf(const V& x) {
  const V a = at_most(5.0F, vabs(x));
  const V near =
      a * 1.12837917F *
      polynomial(a * a, 1.0F, -1.0F / 3, 1.0F / 10, -1.0F / 42, 1.0F / 216, -1.0F / 1320, 1.0F / 9360, -1.0F / 75600);
  const V far = 1.0F - times_tail(broadcast<lanes<V>>(2.0F), a * 1.41421356F);
  return with_sign_of(x, a < 0.7F ? near : far);
}

// The quotient makes up for the rounding of 1 + x.
template <FloatVector V>
TYPESHARD_INLINE V vlog1p(const V& x) {
  const V sum = x + 1.0F, bounded = at_most(0x1p30F, x);
  const V corrected = vlog(sum) * (bounded / ((bounded + 1.0F) - 1.0F));
  return sum == 1.0F ? x : corrected;
}

// sin(x + quarters * pi / 2). Whole quarter turns are taken off in double, which is exact enough up to 2^20.
template <FloatVector V>
TYPESHARD_INLINE V shifted_sine(const V& x, std::uint32_t quarters) {
  using Doubles = Vec<double, lanes<V>>;
  constexpr float rounder = 0x1.8p23F;
  const V turned = x * 0.636619772F + rounder;
  const Doubles n = __builtin_convertvector(turned - rounder, Doubles);
  const V r =
      __builtin_convertvector(__builtin_convertvector(x, Doubles) - n * 0x1.921fb544p0 - n * 0x1.0b4611a626331p-34, V);
  const BitsOf<V> quadrant = same_bits<BitsOf<V>>(turned) + quarters;
  const V sine = r * polynomial(r * r, 1.0F, -1.0F / 6, 1.0F / 120, -1.0F / 5040, 1.0F / 362880, -1.0F / 39916800.0F);
  const V cosine = polynomial(r * r, 1.0F, -1.0F / 2, 1.0F / 24, -1.0F / 720, 1.0F / 40320, -1.0F / 3628800);
  V result = same_bits<V>(same_bits<BitsOf<V>>((quadrant & 1U) != 0 ? cosine : sine) ^ ((quadrant & 2U) << 30U));
  if (fold_lanes<Reduction::max>(vabs(x)) < 0x1p20F) return result;
  for (int i = 0; i < lanes<V>; ++i) {
    if (!(__builtin_fabsf(x[i]) < 0x1p20F)) result[i] = quarters == 0 ? __builtin_sinf(x[i]) : __builtin_cosf(x[i]);
  }
  return result;
}

template <FloatVector V>
TYPESHARD_INLINE V vsin(const V& x) {
  return shifted_sine(x, 0);
}
template <FloatVector V>
TYPESHARD_INLINE V vcos(const V& x) {
  return shifted_sine(x, 1);
}

}  // namespace typeshard::detail::cpu

// The vector forms of core/math.hpp.
namespace typeshard::detail::math {

// clang-format off
#define TYPESHARD_VECTOR_FORM(name) \
  template <cpu::Vector V> TYPESHARD_INLINE V name(const V& x) { \
    if constexpr (cpu::FloatVector<V>) { return cpu::v##name(x); } else { \
      V result = x; \
      for (int i = 0; i < cpu::lanes<V>; ++i) result[i] = name(x[i]); \
      return result; } }
// clang-format on
TYPESHARD_VECTOR_FORM(exp)
TYPESHARD_VECTOR_FORM(log)
TYPESHARD_VECTOR_FORM(log1p)
TYPESHARD_VECTOR_FORM(sin)
TYPESHARD_VECTOR_FORM(cos)
TYPESHARD_VECTOR_FORM(erf)
TYPESHARD_VECTOR_FORM(sqrt)
TYPESHARD_VECTOR_FORM(tanh)
TYPESHARD_VECTOR_FORM(sigmoid)
TYPESHARD_VECTOR_FORM(silu)
TYPESHARD_VECTOR_FORM(gelu)
TYPESHARD_VECTOR_FORM(gelu_tanh)
#undef TYPESHARD_VECTOR_FORM

template <Floating T, cpu::Vector V>
TYPESHARD_INLINE V exp_for(const V& x) {
  return exp(x);
}

template <cpu::Vector Mask>
TYPESHARD_INLINE auto flags(const Mask& is_true) {
  return -__builtin_convertvector(is_true, cpu::Vec<std::int32_t, cpu::lanes<Mask>>);
}

// The comparison may be of lanes of another size.
template <cpu::Vector Mask, cpu::Vector V>
TYPESHARD_INLINE V select(const Mask& is_true, const V& a, const V& b) {
  return __builtin_convertvector(is_true, decltype(a < b)) != 0 ? a : b;
}

}  // namespace typeshard::detail::math
