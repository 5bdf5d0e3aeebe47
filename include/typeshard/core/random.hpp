// Random numbers that depend only on a key and an index, with the same bits on every device and in every release.
#pragma once

#include <concepts>
#include <cstdint>

#include "typeshard/core/index.hpp"

namespace typeshard {
namespace detail {

struct RandomWords {
  std::uint32_t word[4];
};

// Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3").
TYPESHARD_HOST_DEVICE constexpr RandomWords philox(std::uint64_t key, std::uint64_t low, std::uint64_t high) {
  using U32 = std::uint32_t;
  RandomWords state{{U32(low), U32(low >> 32U), U32(high), U32(high >> 32U)}};
  auto key0 = U32(key);
  auto key1 = U32(key >> 32U);
  for (int round = 0; round < 10; ++round, key0 += 0x9e3779b9U, key1 += 0xbb67ae85U) {
    const std::uint64_t first = std::uint64_t{0xd2511f53U} * state.word[0];
    const std::uint64_t second = std::uint64_t{0xcd9e8d57U} * state.word[2];
    state = {
        {U32(second >> 32U) ^ state.word[1] ^ key0, U32(second), U32(first >> 32U) ^ state.word[3] ^ key1, U32(first)}};
  }
  return state;
}

// The high half of the counter, so that one key gives unrelated numbers to each use.
enum class Stream : std::uint8_t { normal, dropout, fold, sample, uniform, attention };

// The words of elements 4 * block to 4 * block + 3.
TYPESHARD_HOST_DEVICE constexpr RandomWords random_words(std::uint64_t key, Stream stream, Index block) {
  return philox(key, static_cast<std::uint64_t>(block), static_cast<std::uint64_t>(stream));
}

// values[i]. On a GPU, an index that is known only at run time would move the array out of registers.
template <class V>
TYPESHARD_HOST_DEVICE constexpr V pick(const V (&values)[4], Index i) {
  return i < 2 ? (i == 0 ? values[0] : values[1]) : (i == 2 ? values[2] : values[3]);
}

// The series below are in 31-bit fixed point, because floating-point ones would change with the maths library and
// with the compiler's use of fused multiply-adds.
inline constexpr Index fixed_one = Index{1} << 31;

// Both recur at compile time, so that they divide only by constants. This one is 1/Odd + square/(Odd + 2) + ...
template <Index Odd>
TYPESHARD_HOST_DEVICE constexpr Index atanh_series(Index square) {
  if constexpr (Odd > 19) {
    return 0;
  } else {
    return fixed_one / Odd + ((atanh_series<Odd + 2>(square) * square) >> 31);
  }
}

template <Index Even>
TYPESHARD_HOST_DEVICE constexpr Index cosine_series(Index square) {
  if constexpr (Even > 16) {
    return fixed_one;
  } else {
    return fixed_one - ((cosine_series<Even + 2>(square) * (square / (Even * (Even - 1)))) >> 31);
  }
}

// -ln((word + 0.5) / 2^32)
TYPESHARD_HOST_DEVICE constexpr Index negative_log(std::uint32_t word) {
  constexpr Index ln2 = 1488522236;
  Index mantissa = 2 * Index{word} + 1;
  Index halvings = 1;
  for (; mantissa < 2 * fixed_one; mantissa *= 2) ++halvings;
  const Index ratio = (mantissa / 2 - fixed_one) * fixed_one / (mantissa / 2 + fixed_one);
  const Index series = atanh_series<1>((ratio * ratio) >> 31);
  return max(halvings * ln2 - ((series * ratio) >> 30), 0);
}

// cos(2 pi word / 2^32)
TYPESHARD_HOST_DEVICE constexpr Index cosine_of_turn(std::uint32_t word) {
  constexpr Index half_pi = 3373259426;
  constexpr Index quarter = Index{1} << 30;
  const Index folded = min(word, 4 * quarter - word);
  const Index angle = (min(folded, 2 * quarter - folded) * half_pi) >> 30;
  const Index series = cosine_series<2>(((angle / 2) * angle) >> 30);
  return folded > quarter ? -series : series;
}

// The Box-Muller transform: each pair of words gives two standard normal values.
TYPESHARD_HOST_DEVICE inline void to_normals(const RandomWords& words, double (&normals)[4]) {
  for (int pair = 0; pair < 4; pair += 2) {
    const double radius = __builtin_sqrt(static_cast<double>(negative_log(words.word[pair])) * 0x1p-30) * 0x1p-31;
    normals[pair] = radius * static_cast<double>(cosine_of_turn(words.word[pair + 1]));
    normals[pair + 1] = radius * static_cast<double>(cosine_of_turn(words.word[pair + 1] - (1U << 30U)));
  }
}

}  // namespace detail

/// Names one stream of random numbers. Every rank passes the same key.
class Key {
 public:
  template <std::integral Seed>
  constexpr explicit Key(Seed seed) : seed_(static_cast<std::uint64_t>(seed)) {}

  /// A key that is independent of this one and of its other folds.
  template <std::integral N>
  constexpr Key fold(N n) const {
    const detail::RandomWords words = detail::random_words(seed_, detail::Stream::fold, static_cast<Index>(n));
    return Key(std::uint64_t{words.word[0]} | (std::uint64_t{words.word[1]} << 32U));
  }

  /// `Key{key.seed()}` is `key`.
  constexpr std::uint64_t seed() const { return seed_; }

  friend constexpr bool operator==(const Key&, const Key&) = default;

 private:
  std::uint64_t seed_;
};

namespace detail {

template <class... Arguments>
concept WithoutKey = !(std::convertible_to<Arguments, Key> || ...);

}  // namespace detail

}  // namespace typeshard
