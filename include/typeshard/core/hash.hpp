// The 64-bit digests by which ranks compare their calls and their data.
#pragma once

#include <cstdint>
#include <cstring>

#include "typeshard/core/index.hpp"

namespace typeshard::detail {

using Digest = std::uint64_t;

// Bijective in each argument, so changing one word always changes the digest. The offset keeps small words, such as
// ranks, from mapping to small digests, which the next word could cancel.
constexpr Digest mix(Digest digest, Digest word) {
  const Digest product = ((digest ^ word) + 0xd1b54a32d192ed03U) * 0x9e3779b97f4a7c15U;
  return product ^ (product >> 29U);
}

constexpr Digest mix_index(Digest digest, Index word) { return mix(digest, static_cast<Digest>(word)); }

inline Digest mix_bytes(Digest digest, const void* data, Index bytes) {
  for (Index at = 0; at < bytes; at += 8) {
    Digest word = 0;
    std::memcpy(&word, static_cast<const char*>(data) + at, to_size(min(8, bytes - at)));
    digest = mix(digest, word);
  }
  return digest;
}

// Hashes tensor data. Independent chains keep the multiplier busy, so the hash runs at memory bandwidth.
[[gnu::noinline]] inline Digest hash_bytes(const void* data, Index bytes) {
  constexpr Index lanes = 8;
  const auto* first = static_cast<const char*>(data);
  Digest chains[lanes] = {};
  Index at = 0;
  for (; at + 8 * lanes <= bytes; at += 8 * lanes) {
    __builtin_prefetch(first + min(at + 2048, bytes));
    TYPESHARD_UNROLL
    for (Index lane = 0; lane < lanes; ++lane) {
      Digest word = 0;
      std::memcpy(&word, first + at + 8 * lane, sizeof word);
      chains[lane] = mix(chains[lane], word);
    }
  }
  return mix_bytes(mix_bytes(0, chains, sizeof chains), first + at, bytes - at);
}

constexpr Digest mix_text(Digest digest, const char* text) {
  for (; *text != '\0'; ++text) digest = mix_index(digest, *text);
  return digest;
}

// Of a type's name, with its template arguments.
template <class T>
constexpr Digest hash_name() {
  return mix_text(0, __PRETTY_FUNCTION__);
}
template <class T>
inline constexpr Digest digest_of_name = hash_name<T>();

}  // namespace typeshard::detail
