// The CPU's attention kernels, and how a rank's threads share them.
#pragma once

#include "typeshard/attention/cpu_blocked.hpp"
#include "typeshard/attention/cpu_decode.hpp"
#include "typeshard/backend/cpu/shares.hpp"
#include "typeshard/runtime/rank.hpp"

namespace typeshard::detail {
namespace cpu::attention {

// How a rank's threads share attention. Each takes a run of work items, in a workspace of its own. An item is one of
// the `parts` equal parts of a head, so that threads have as much to do even if they do not divide the heads.
struct WorkItems {
  WorkItems(const AttentionSizes& a, Index max_parts) {
    // Waking a thread costs about as much as this many scores.
    constexpr Index min_scores = 256;
    const Index heads = a.batch * a.heads;
    threads = min(team_size(), max(1, min(a.keys, 1 << 20) * min(heads * a.rows(), 1 << 20) / min_scores));
    while (heads * parts % threads != 0 && parts < max_parts) ++parts;
    count = heads * parts;
    threads = max(1, min(threads, count));
  }

  Index threads = 1, parts = 1, count = 0;
};

template <class Method, Floating T, Floating K>
[[gnu::noinline]] Index bytes_per_thread(const Attention<T, K>& a) {
  return Method(a, nullptr, Isa::baseline).workspace_bytes();
}

template <class Method, Floating T, Floating K>
Index workspace_bytes(const Attention<T, K>& a) {
  return WorkItems(a, Method::max_parts(a)).threads * bytes_per_thread<Method>(a);
}

template <class Method, Floating T, Floating K, class Result>
void for_each_head(Rank& rank, const Attention<T, K>& a, const Result& result, const CallSite& site) {
  const WorkItems items(a, Method::max_parts(a));
  const Index bytes = bytes_per_thread<Method>(a);
  const Workspace workspace(rank, items.threads * bytes, site);
  in_parallel(items.threads, 1, [&](Index begin, Index end) {
    Method method(a, workspace.data() + begin * bytes, best_isa());
    // Sequences with masks of their own differ in work, so then each thread takes some heads of every one.
    const bool alternates = a.mask.differs_by_sequence() && items.count % items.threads == 0;
    for (Index i = items.count * begin / items.threads; i < items.count * end / items.threads; ++i) {
      const Index share = items.count / items.threads;
      const Index item = alternates ? i % share * items.threads + i / share : i;
      const Index head = item / items.parts;
      method.run({head / a.heads, head % a.heads, item % items.parts, items.parts}, result);
    }
  });
}

}  // namespace cpu::attention

template <Floating T, Floating K>
void attention_forward(Cpu /*device*/, Rank& rank, const Attention<T, K>& a, const AttentionOutput<T>& result,
                       const CallSite& site) {
  using Decode = cpu::attention::DecodeAttention<T, K>;
  if (Decode::suits(a, result.accumulates)) return cpu::attention::for_each_head<Decode>(rank, a, result, site);
  cpu::attention::for_each_head<cpu::attention::BlockedAttention<T, K, AttentionPass::forward>>(rank, a, result, site);
}

template <Floating T>
void attention_backward(Cpu /*device*/, Rank& rank, const Attention<T>& a, const AttentionGradients<T>& g,
                        const CallSite& site) {
  cpu::attention::for_each_head<cpu::attention::BlockedAttention<T, T, AttentionPass::backward>>(rank, a, g, site);
}

// No count is 0.
template <Floating To, Floating From>
void copy_heads(Cpu /*device*/, Queue& /*queue*/, const HeadCounts& n, const Heads<To>& to,
                const Heads<const From>& from) {
  cpu::share_rows(n.batch * n.heads, n.tokens * n.length, [&](Index i) {
    cpu::copy_block(cpu::best_isa(), n.tokens, n.length, from.at(i / n.heads, 0, i % n.heads), from.token_stride,
                    to.at(i / n.heads, 0, i % n.heads), to.token_stride);
  });
}

}  // namespace typeshard::detail
