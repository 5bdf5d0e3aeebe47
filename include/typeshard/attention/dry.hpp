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

// For one sequence and one query head. Where only the device knows the positions, no pair can be left out.
inline double visible_pairs(DryQueue& queue, const AttentionSizes& n) {
  if (n.key_at.listed == nullptr && n.query_at.listed == nullptr) {
    const Index lead = n.query_at.first - n.key_at.first;
    if (lead >= n.keys) return real(n.queries) * real(n.keys);
    return up_to(lead + n.queries, n.keys) - up_to(lead, n.keys);
  }
  if (n.key_at.on_host == nullptr || n.query_at.on_host == nullptr) return real(n.queries) * real(n.keys);

  // Every layer and micro-batch asks about the same few blocks.
  const void* const blocks[] = {n.query_at.on_host, n.key_at.on_host};
  const Digest key =
      mix_bytes(mix_index(mix_index(0, n.queries), n.keys), static_cast<const void*>(blocks), sizeof blocks);
  const auto [known, is_new] = queue.mask_counts().try_emplace(key, 0);
  if (!is_new) return known->second;
  std::vector<Index> keys(n.key_at.on_host, n.key_at.on_host + n.keys);
  std::sort(keys.begin(), keys.end());
  for (Index i = 0; i < n.queries; ++i) {
    known->second += real(std::upper_bound(keys.begin(), keys.end(), n.query_at.on_host[i]) - keys.begin());
  }
  return known->second;
}

// `length` multiplications for each pair of a query and a key. A GPU also writes `tiles` matrices of scores to its
// memory, in two types each, and reads them back.
template <Floating T, Floating K>
void count_work(DryQueue& queue, const AttentionSizes& n, Index length, Index tiles) {
  const double pairs = visible_pairs(queue, n) * static_cast<double>(n.batch * n.heads * n.group);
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
