// The plain values that every device's attention kernels take. None says anything about sharding.
//
// cpu.hpp, cuda.cuh and dry.hpp each overload `attention_forward`, `attention_backward` and `copy_heads`. The first two
// are given at least one query, and values of at least one element; the second also at least one key.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "typeshard/attention/scores.hpp"

namespace typeshard::detail {

inline constexpr Index page_tokens = 32;

// One contiguous vector for each sequence, token and head. Strides count elements.
template <class T>
struct Heads {
  T* data;
  Index batch_stride, token_stride, head_stride;
  // If not null, the addresses of pages, as [page, batch_stride], in place of `data`. Only a page's tokens are then
  // evenly spaced, from `page_offset` on.
  const Index* pages = nullptr;
  Index page_offset = 0;

  TYPESHARD_HOST_DEVICE T* at(Index sequence, Index token, Index head) const {
    if (pages != nullptr) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      T* page = reinterpret_cast<T*>(pages[token / page_tokens * batch_stride + sequence]);
      return page + page_offset + token % page_tokens * token_stride + head * head_stride;
    }
    return data + sequence * batch_stride + token * token_stride + head * head_stride;
  }
};

struct HeadCounts {
  Index batch, tokens, heads, length;
};

struct AttentionSizes {
  Index batch, heads, group, queries, keys, head_dim, value_dim;
  double scale;
  // In the device's memory.
  Visibility mask;
  ScoreMod mod;
  // The same mask in the host's memory. If the host does not know it, this one hides nothing.
  Visibility host_mask;
  // Tells host masks with lists apart.
  std::uint64_t mask_id;
  // Tiles of keys count from the first token of each document, so that a query's bits do not depend on the others.
  bool is_batch_invariant = false;

  // The queries of one KV head are the rows of one matrix: each token's whole group, then the next token's.
  TYPESHARD_HOST_DEVICE Index rows() const { return queries * group; }
  // The index of such a row's vector in a dense [batch, queries, heads, group, ...].
  TYPESHARD_HOST_DEVICE Index row_index(Index sequence, Index head, Index row) const {
    return ((sequence * queries + row / group) * heads + head) * group + row % group;
  }
  TYPESHARD_HOST_DEVICE Index offset_in(const RowStrides& strides, Index sequence, Index head, Index row) const {
    return strides.offset(sequence, row / group, head, row % group);
  }
};

template <Floating T, Floating K = T>
struct Attention : AttentionSizes {
  const T* q;
  Heads<const K> k, v;
};

// The output of attention, accumulated over one block of keys after another. All are dense, in the order of q.
template <Floating T>
struct AttentionOutput {
  // Null unless these are the last keys; `out_accum` then takes the result, unrounded.
  T* out;
  Wide<T>* out_accum;
  // For each query, the log-sum-exp of its scores; -inf while it has seen no key. May be null if there is only
  // one block.
  Wide<T>* lse;
  // Whether `out_accum` and `lse` hold the result for earlier keys.
  bool accumulates;
};

// All are dense. `dq` is added to; `dk` and `dv` are overwritten.
template <Floating T>
struct AttentionGradients {
  const T* d_out;
  // Over all the blocks of keys.
  const Wide<T>* lse;
  // For each query, the dot product of its output and that output's gradient: D in FlashAttention.
  const Wide<T>* delta;
  Wide<T>*dq, *dk, *dv;
  // Added to, from this block's first key on; may be null. No two sequences or KV heads share an element.
  Wide<T>* d_bias;
  RowStrides d_bias_strides;
};

// `decode` is the forward pass of a few queries, which has a kernel of its own.
enum class AttentionPass : std::uint8_t { decode, forward, backward };

// A bump allocator over workspace memory. With a null pointer it only counts the bytes.
class WorkspaceAllocator {
 public:
  WorkspaceAllocator(std::byte* memory, Index alignment) : memory_(memory), alignment_(alignment) {}

  template <class T>
  T* take(Index count) {
    const Index first = std::exchange(used_, used_ + ceil_div(count * Index{sizeof(T)}, alignment_) * alignment_);
    return memory_ != nullptr ? reinterpret_cast<T*>(memory_ + first) : nullptr;
  }
  Index bytes() const { return used_; }

 private:
  std::byte* memory_;
  Index alignment_;
  Index used_ = 0;
};

}  // namespace typeshard::detail
