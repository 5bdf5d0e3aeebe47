// Attention in a dry run, with the workspace and the memory traffic of the device that it stands for.
#pragma once

#include <algorithm>
#include <vector>

#include "typeshard/attention/cpu.hpp"
#include "typeshard/attention/cuda_workspace.hpp"
#include "typeshard/backend/dry/kernels.hpp"

namespace typeshard::detail {
namespace dry::attention {

inline double real(Index count) { return static_cast<double>(count); }

// What the queries at positions below `end` see of the keys at 0 to `keys` - 1.
inline double up_to(Index end, Index keys) {
  const double side = real(min(max(end, 0), keys));
  return side * (side + 1) / 2 + real(max(end - keys, 0)) * real(keys);
}

// The pairs in which the key is at most `reach` after the query.
inline double pairs_within(const AttentionSizes& n, Index reach) {
  const Index lead = n.host_mask.first_query + reach - n.host_mask.first_key;
  return lead >= n.keys ? real(n.queries) * real(n.keys) : up_to(lead + n.queries, n.keys) - up_to(lead, n.keys);
}

inline double listed_pairs(const AttentionSizes& n, Index sequence) {
  std::vector<Index> keys(to_size(n.keys));
  for (Index j = 0; j < n.keys; ++j) keys[to_size(j)] = n.host_mask.key_position(sequence, j);
  std::sort(keys.begin(), keys.end());
  double pairs = 0;
  for (Index i = 0; i < n.queries; ++i) {
    const Interval seen = n.host_mask.seen_by(sequence, i);
    const auto first = std::lower_bound(keys.begin(), keys.end(), seen.first);
    pairs += real(std::upper_bound(first, keys.end(), seen.last) - first);
  }
  return pairs;
}

// For one query head of all the sequences. Where only the device knows the positions, no pair can be left out.
inline double visible_pairs(DryQueue& queue, const AttentionSizes& n) {
  const Visibility& mask = n.host_mask;
  if (!mask.is_listed()) {
    return real(n.batch) * (pairs_within(n, mask.right < 0 ? max_elements : mask.right) -
                            (mask.left < 0 ? 0 : pairs_within(n, -mask.left - 1)));
  }
  // Every layer and micro-batch asks about the same few blocks.
  const Digest key = digest_of_arguments(n.mask_id, n.batch, n.queries, n.keys, mask.left, mask.right);
  const auto [known, is_new] = queue.mask_counts().try_emplace(key, 0);
  const Index distinct = mask.differs_by_sequence() ? n.batch : 1;
  for (Index s = 0; s < distinct && is_new; ++s) known->second += listed_pairs(n, s) * real(n.batch) / real(distinct);
  return known->second;
}

// `length` multiplications for each pair of a query and a key. A GPU also writes `tiles` matrices of scores to its
// memory, in two types each, and reads them back.
template <Floating T, Floating K>
void count_work(DryQueue& queue, const AttentionSizes& n, Index length, Index tiles) {
  const double pairs = visible_pairs(queue, n) * real(n.heads * n.group);
  const Index operands = n.batch * n.heads * length * (n.rows() * Index{sizeof(T)} + n.keys * Index{sizeof(K)});
  queue.compute(2 * pairs * static_cast<double>(length), static_cast<double>(operands));
  if (!queue.hardware().is_gpu || gpu::attention::forward_pass(n) == AttentionPass::decode) return;
  queue.compute(0, pairs * static_cast<double>(2 * tiles * Index{sizeof(Wide<T>) + sizeof(T)}));
}

}  // namespace dry::attention

template <Floating T, Floating K>
void attention_forward(Dry /*device*/, Rank& rank, const Attention<T, K>& a, const AttentionOutput<T>& result,
                       const CallSite& /*site*/) {
  using Decode = cpu::attention::DecodeAttention<T, K>;
  using Blocked = cpu::attention::BlockedAttention<T, K, AttentionPass::forward>;
  dry::DryQueue& queue = dry::queue_of(rank.queue());
  if (queue.hardware().is_gpu) {
    queue.use_workspace(gpu::attention::Buffers<T>(a, gpu::attention::forward_pass(a)).workspace.bytes());
  } else {
    queue.use_workspace(Decode::suits(a, result.accumulates) ? cpu::attention::workspace_bytes<Decode>(a)
                                                             : cpu::attention::workspace_bytes<Blocked>(a));
  }
  dry::attention::count_work<T, K>(queue, a, a.head_dim + a.value_dim, 1);
}

// The scores are recomputed, and then four products give the gradients.
template <Floating T>
void attention_backward(Dry /*device*/, Rank& rank, const Attention<T>& a, const AttentionGradients<T>& /*g*/,
                        const CallSite& /*site*/) {
  using Blocked = cpu::attention::BlockedAttention<T, T, AttentionPass::backward>;
  dry::DryQueue& queue = dry::queue_of(rank.queue());
  queue.use_workspace(queue.hardware().is_gpu ? gpu::attention::Buffers<T>(a, AttentionPass::backward).workspace.bytes()
                                              : cpu::attention::workspace_bytes<Blocked>(a));
  dry::attention::count_work<T, T>(queue, a, 3 * a.head_dim + 2 * a.value_dim, 2);
}

void copy_heads(Dry /*device*/, Queue& queue, const HeadCounts& n, const auto& to, const auto& from) {
  dry::pass(queue, n.batch * n.tokens * n.heads * n.length, to.data, from.data);
}

}  // namespace typeshard::detail
