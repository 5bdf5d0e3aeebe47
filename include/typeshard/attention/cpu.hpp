// The CPU's attention kernels, under the names by which every device offers them.
#pragma once

#include <cstddef>

#include "typeshard/attention/cpu_blocked.hpp"
#include "typeshard/attention/cpu_rows.hpp"
#include "typeshard/backend/cpu/fold.hpp"
#include "typeshard/backend/cpu/shares.hpp"
#include "typeshard/core/device.hpp"

namespace typeshard::detail {
namespace cpu::attention {

// How a rank's threads share attention. Each takes a run of work items, in a workspace of its own. An item is one of
// the `parts` equal parts of a head, so that threads have as much to do even if they do not divide the heads.
struct WorkItems {
  WorkItems(const AttentionSizes& a, Index most_parts) {
    // Waking a thread costs about as much as this many scores.
    constexpr Index least_scores = 256;
    const Index heads = a.batch * a.heads;
    threads = min(team_size(), max(1, min(a.keys, 1 << 20) * min(heads * a.rows(), 1 << 20) / least_scores));
    while (heads * parts % threads != 0 && parts < most_parts) ++parts;
    count = heads * parts;
    threads = max(1, min(threads, count));
  }

  Index threads = 1, parts = 1, count = 0;
};

struct Kernels {
  template <Floating T, Floating K>
  static Index scratch_bytes(const Attention<T, K>& a, const Attended<T>& result) {
    using FewRows = FewRowsAttention<T, K>;
    return FewRows::suits(a, result.resumes) ? bytes_for<FewRows>(a) : bytes_for<BlockedAttention<T, K>>(a);
  }

  template <Floating T, Floating K>
  static void attend(Queue& /*queue*/, const Attention<T, K>& a, const Attended<T>& result, std::byte* workspace) {
    if (FewRowsAttention<T, K>::suits(a, result.resumes)) {
      each_head<FewRowsAttention<T, K>>(a, result, workspace);
    } else {
      each_head<BlockedAttention<T, K>>(a, result, workspace);
    }
  }

  template <Floating T>
  static Index gradient_scratch_bytes(const Attention<T>& a) {
    return bytes_for<BlockedAttentionGradient<T>>(a);
  }

  template <Floating T>
  static void differentiate(Queue& /*queue*/, const Attention<T>& a, const AttentionGradients<T>& gradients,
                            std::byte* workspace) {
    each_head<BlockedAttentionGradient<T>>(a, gradients, workspace);
  }

  // No count is 0.
  template <Floating To, Floating From>
  static void copy_heads(Queue& /*queue*/, const HeadCounts& n, const Heads<To>& to, const Heads<const From>& from) {
    share_rows(n.batch * n.heads, n.tokens * n.length, [&](Index i) {
      copy_block(best_isa(), n.tokens, n.length, from.at(i / n.heads, 0, i % n.heads), from.token_step,
                 to.at(i / n.heads, 0, i % n.heads), to.token_step);
    });
  }

 private:
  template <class Method, Floating T, Floating K>
  static Index bytes_for(const Attention<T, K>& a) {
    return WorkItems(a, Method::most_parts(a)).threads * bytes_of_one<Method>(a);
  }

  template <class Method, Floating T, Floating K>
  [[gnu::noinline]] static Index bytes_of_one(const Attention<T, K>& a) {
    BumpAllocator<Wide<T>> counter(nullptr);
    const Method method(a, counter, Isa::baseline);
    return counter.bytes();
  }

  template <class Method, Floating T, Floating K, class Result>
  static void each_head(const Attention<T, K>& a, const Result& result, std::byte* workspace) {
    const WorkItems items(a, Method::most_parts(a));
    const Index bytes = items.threads > 1 ? bytes_of_one<Method>(a) : 0;
    in_parallel(items.threads, 1, [&](Index begin, Index end) {
      BumpAllocator<Wide<T>> allocator(workspace + begin * bytes);
      Method method(a, allocator, best_isa());
      for (Index item = items.count * begin / items.threads; item < items.count * end / items.threads; ++item) {
        const Index head = item / items.parts;
        method.run({head / a.heads, head % a.heads, item % items.parts, items.parts}, result);
      }
    });
  }
};

}  // namespace cpu::attention

template <>
struct AttentionKernels<Cpu> : cpu::attention::Kernels {};

}  // namespace typeshard::detail
