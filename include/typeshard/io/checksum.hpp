// The checksum of the checkpoint format, which must never change.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>

#include "typeshard/core/index.hpp"

namespace typeshard::detail {

// A sum modulo 2^64 of one hash for each element, so that the checksums of any pieces add up to the whole tensor's.
using Checksum = std::uint64_t;

// SplitMix64's output number `index`, seeded with the element's bits. It is one-to-one in `bits`, so a change to a
// single element always changes the checksum.
constexpr Checksum checksum_term(std::uint64_t bits, Index index) {
  std::uint64_t z = bits + static_cast<std::uint64_t>(index + 1) * 0x9e3779b97f4a7c15U;
  z = (z ^ (z >> 30U)) * 0xbf58476d1ce4e5b9U;
  z = (z ^ (z >> 27U)) * 0x94d049bb133111ebU;
  return z ^ (z >> 31U);
}

template <class Bits>
Checksum checksum_of(const void* data, Index first, Index count) {
  Checksum sum = 0;
  for (Index i = 0; i < count; ++i) {
    Bits bits = 0;
    std::memcpy(&bits, static_cast<const char*>(data) + to_size(i) * sizeof bits, sizeof bits);
    sum += checksum_term(bits, first + i);
  }
  return sum;
}

// Elements have `size` bytes: 1, 2, 4 or 8, or 16, which are stored as two of 8. `first` is the index of data[0] in the
// whole tensor.
inline Checksum checksum_of(const void* data, Index size, Index first, Index count) {
  if (size == 16) return checksum_of<std::uint64_t>(data, 2 * first, 2 * count);
  if (size == 1) return checksum_of<std::uint8_t>(data, first, count);
  if (size == 2) return checksum_of<std::uint16_t>(data, first, count);
  return size == 4 ? checksum_of<std::uint32_t>(data, first, count) : checksum_of<std::uint64_t>(data, first, count);
}

inline Checksum checksum_of(std::string_view text) {
  return checksum_of<std::uint8_t>(text.data(), 0, static_cast<Index>(text.size()));
}

// For storing 64-bit values in JSON, where many readers would round them as numbers.
inline std::string hexadecimal(std::uint64_t value) {
  std::string text(16, '0');
  for (std::size_t i = 16; i-- > 0; value >>= 4U) text[i] = "0123456789abcdef"[value % 16];
  return text;
}

}  // namespace typeshard::detail
