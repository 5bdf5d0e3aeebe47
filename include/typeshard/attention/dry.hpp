// Attention in a dry run, with the workspace and the memory traffic of the device that it stands for.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "typeshard/attention/cpu.hpp"
#include "typeshard/attention/cuda_workspace.hpp"
#include "typeshard/backend/dry/kernels.hpp"

namespace typeshard::detail {

// As with GEMMs, the kernels take their workspace themselves.
template <>
struct AttentionKernels<Dry> {
  static Index scratch_bytes(const AttentionSizes& /*a*/, const auto& /*result*/) { return 0; }
  static Index gradient_scratch_bytes(const AttentionSizes& /*a*/) { return 0; }

  template <Floating T, Floating K>
  static void attend(Queue& queue, const Attention<T, K>& a, const Attended<T>& result, std::byte* /*workspace*/) {
    dry::DryQueue& dry = dry::accounts(queue);
    dry.use_workspace(dry.hardware().is_gpu ? gpu::attention::forward_bytes<T>(a)
                                            : AttentionKernels<Cpu>::scratch_bytes(a, result));
    work<T, K>(dry, a, a.head_dim + a.value_dim, 1);
  }

  // The scores are worked out again, and then four products give the gradients.
  template <Floating T>
  static void differentiate(Queue& queue, const Attention<T>& a, const AttentionGradients<T>& /*gradients*/,
                            std::byte* /*workspace*/) {
    dry::DryQueue& dry = dry::accounts(queue);
    dry.use_workspace(dry.hardware().is_gpu ? gpu::attention::backward_bytes<T>(a)
                                            : AttentionKernels<Cpu>::gradient_scratch_bytes(a));
    work<T, T>(dry, a, 3 * a.head_dim + 2 * a.value_dim, 2);
  }

  static void copy_heads(Queue& q, const HeadCounts& n, const auto& to, const auto& from) {
    dry::pass(q, n.batch * n.tokens * n.heads * n.length, to.data, from.data);
  }

 private:
  // `length` multiplications for each pair of a query and a key. A GPU also writes `tiles` matrices of scores to its
  // memory, in two types each, and reads them back.
  template <Floating T, Floating K>
  static void work(dry::DryQueue& dry, const AttentionSizes& n, Index length, Index tiles) {
    const double pairs = visible_pairs(dry, n) * static_cast<double>(n.batch * n.heads * n.group);
    const Index operands = n.batch * n.heads * length * (n.rows() * Index{sizeof(T)} + n.keys * Index{sizeof(K)});
    dry.compute(2 * pairs * static_cast<double>(length), static_cast<double>(operands));
    if (!dry.hardware().is_gpu || gpu::attention::has_few_rows(n)) return;
    dry.compute(0, pairs * static_cast<double>(2 * tiles * Index{sizeof(Wide<T>) + sizeof(T)}));
  }

  // For one sequence and one query head. Where only the device knows the positions, no pair can be left out.
  static double visible_pairs(dry::DryQueue& dry, const AttentionSizes& n) {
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
    const auto [known, is_new] = dry.mask_counts().try_emplace(key, 0);
    if (!is_new) return known->second;
    std::vector<Index> keys(n.key_at.on_host, n.key_at.on_host + n.keys);
    std::sort(keys.begin(), keys.end());
    for (Index i = 0; i < n.queries; ++i) {
      known->second += real(std::upper_bound(keys.begin(), keys.end(), n.query_at.on_host[i]) - keys.begin());
    }
    return known->second;
  }

  static double real(Index count) { return static_cast<double>(count); }

  // What the queries at positions below `end` see of the keys at 0 to `keys` - 1.
  static double up_to(Index end, Index keys) {
    const double side = real(min(max(end, 0), keys));
    return side * (side + 1) / 2 + real(max(end - keys, 0)) * real(keys);
  }
};

}  // namespace typeshard::detail
