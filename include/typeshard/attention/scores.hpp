// Which keys a query sees, and what happens to a score besides its scaling. Every device's kernels share these.
#pragma once

#include <cstdint>

#include "typeshard/core/kernel.hpp"
#include "typeshard/core/random.hpp"

namespace typeshard::detail {

// The position of a key that is padding, which lies in no query's interval.
inline constexpr Index padding_position = INT64_MAX;

// Of positions, with both ends.
struct Interval {
  Index first = INT64_MIN, last = padding_position - 1;

  static constexpr Interval none() { return {padding_position, INT64_MIN}; }
  TYPESHARD_HOST_DEVICE bool contains(Index position) const { return first <= position && position <= last; }
  TYPESHARD_HOST_DEVICE bool meets(const Interval& other) const { return first <= other.last && other.first <= last; }
  TYPESHARD_HOST_DEVICE Interval hull(const Interval& other) const {
    return {min(first, other.first), max(last, other.last)};
  }
};

// Each query sees the keys whose positions lie in an interval. The lists start at one block's first query and key.
struct Visibility {
  // [sequences, queries] and [sequences, keys]. If they are null, positions count up from the next two.
  const Index *query_at = nullptr, *key_at = nullptr;
  Index first_query = 0, first_key = 0;
  // [sequences, queries, 2]: the ends of each query's document. May be null.
  const Index* documents = nullptr;
  // From one sequence to the next; 0 if they share the list.
  Index query_stride = 0, key_stride = 0, document_stride = 0;
  // How far a query sees to either side; -1 for no limit.
  Index left = -1, right = -1;

  TYPESHARD_HOST_DEVICE bool is_listed() const { return key_at != nullptr || documents != nullptr; }
  bool differs_by_sequence() const { return key_stride != 0 || document_stride != 0; }
  TYPESHARD_HOST_DEVICE Index query_position(Index sequence, Index query) const {
    return query_at != nullptr ? query_at[sequence * query_stride + query] : first_query + query;
  }
  TYPESHARD_HOST_DEVICE Index key_position(Index sequence, Index key) const {
    return key_at != nullptr ? key_at[sequence * key_stride + key] : first_key + key;
  }
  TYPESHARD_HOST_DEVICE Interval seen_by(Index sequence, Index query) const {
    Interval seen;
    if (documents != nullptr) {
      const Index* ends = documents + sequence * document_stride + 2 * query;
      seen = {ends[0], ends[1]};
    }
    if (left >= 0) seen.first = max(seen.first, query_position(sequence, query) - left);
    if (right >= 0) seen.last = min(seen.last, query_position(sequence, query) + right);
    return seen;
  }
};

// Of the dimensions of q before its last. A stride is 0 where a tensor broadcasts.
struct RowStrides {
  Index sequence = 0, query = 0, head = 0, member = 0;

  TYPESHARD_HOST_DEVICE Index offset(Index s, Index q, Index h, Index m) const {
    return s * sequence + q * query + h * head + m * member;
  }
};

// Dropout of the probabilities. It depends on the key, the head and the two tokens' positions, and so not on the mesh.
struct AttentionDropout {
  std::uint64_t seed = 0;
  // 0 if there is none.
  Index threshold = 0;
  double scale = 1;
  // These number the query heads of all the sequences.
  Index first_head = 0;
  RowStrides heads{};

  // For the four keys from position 4 * block on.
  TYPESHARD_HOST_DEVICE RandomWords words(Index head, Index query, Index block) const {
    using U = std::uint64_t;
    return philox(seed, (static_cast<U>(query) << 32U) ^ static_cast<U>(block),
                  (static_cast<U>(head) << 8U) | static_cast<U>(Stream::attention));
  }
  TYPESHARD_HOST_DEVICE double factor(const RandomWords& drawn, Index key) const {
    return pick(drawn.word, key & 3) < threshold ? 0 : scale;
  }
};

// A scaled score s becomes softcap * tanh(s / softcap) + bias.
struct ScoreMod {
  // 0 if there is none.
  double softcap = 0;
  // In the wide type, at this block's first key. May be null.
  const void* bias = nullptr;
  RowStrides bias_strides{};
  AttentionDropout dropout{};

  bool is_plain() const { return softcap == 0 && bias == nullptr && dropout.threshold == 0; }
};

}  // namespace typeshard::detail
