// The plain values that every device's attention kernels take. None says anything about sharding.
#pragma once

#include <cstdint>

#include "typeshard/core/kernel.hpp"

namespace typeshard::detail {

// One contiguous vector for each sequence, token and head. Steps count elements.
template <class T>
struct Heads {
  T* data;
  Index batch_step, token_step, head_step;

  TYPESHARD_HOST_DEVICE T* at(Index sequence, Index token, Index head) const {
    return data + sequence * batch_step + token * token_step + head * head_step;
  }
};

struct HeadCounts {
  Index batch, tokens, heads, length;
};

// The positions of some tokens: listed in the device's memory, or else counting up from `first`.
struct Positions {
  const Index* listed = nullptr;
  // The same list, if the host has it too. Without it, a host cannot leave out work that the mask would discard.
  const Index* on_host = nullptr;
  Index first = 0;

  TYPESHARD_HOST_DEVICE Index operator[](Index token) const {
    return listed != nullptr ? listed[token] : first + token;
  }
};

// A query sees the keys whose position is not after its own.
struct AttentionSizes {
  Index batch, heads, group, queries, keys, head_dim, value_dim;
  double scale;
  Positions query_at, key_at;

  // The queries of one KV head are the rows of one matrix: each token's whole group, then the next token's.
  TYPESHARD_HOST_DEVICE Index rows() const { return queries * group; }
  // Of the vector of such a row in a dense [batch, queries, heads, group, ...].
  TYPESHARD_HOST_DEVICE Index place(Index sequence, Index head, Index row) const {
    return ((sequence * queries + row / group) * heads + head) * group + row % group;
  }
};

template <Floating T, Floating K = T>
struct Attention : AttentionSizes {
  const T* q;
  Heads<const K> k, v;
};

// Attention over one block of keys after another. All are dense, in the order of q.
template <Floating T>
struct Attended {
  // Null unless these are the last keys; `running` then takes the result, unrounded.
  T* out;
  Wide<T>* running;
  // For each query, the logarithm of its softmax's divisor; -inf while it has seen no key. May be null if there is only
  // one block.
  Wide<T>* lse;
  // Whether `running` and `lse` hold the result for earlier keys.
  bool resumes;
};

// All are dense. `dq` is added to; `dk` and `dv` are overwritten.
template <Floating T>
struct AttentionGradients {
  const T* d_out;
  // Over all the blocks of keys.
  const Wide<T>* lse;
  // For each query, the dot product of its result and that result's gradient.
  const Wide<T>* delta;
  Wide<T>*dq, *dk, *dv;
};

// Each device specialises this, in cpu.hpp, cuda.cuh and dry.hpp. `attend` and `differentiate` are given at least one
// query, and values of at least one element; `differentiate` also at least one key.
template <Device D>
struct AttentionKernels;

}  // namespace typeshard::detail
