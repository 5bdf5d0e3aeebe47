// The GPU's attention kernels, under the names by which every device offers them.
#pragma once

#include <cstddef>

#include "typeshard/attention/cuda_blocked.cuh"
#include "typeshard/backend/cuda/kernels.hpp"

namespace typeshard::detail {
namespace gpu::attention {

struct Kernels {
  template <Floating T, Floating K>
  static Index scratch_bytes(const Attention<T, K>& a, const Attended<T>& /*result*/) {
    return forward_bytes<T>(a);
  }

  template <Floating T, Floating K>
  static void attend(Queue& queue, const Attention<T, K>& a, const Attended<T>& result, std::byte* workspace) {
    BumpAllocator carver(workspace);
    if (!has_few_rows(a)) {
      BlockedAttention<T>(carver, a).run(queue, a, result);
      return;
    }
    const ScoreTile tile{a, 0, a.rows(), 0, a.keys};
    const Spans<Wide<T>> spans = take_few_rows_spans<T>(carver, a);
    run_blocks(stream_of(queue), attend_span_kernel<T, K>, grid_of(spans.count * tile.lines()), span_keys, tile, a.q,
               a.k, a.v, spans);
    join_spans(queue, tile, spans, result);
  }

  template <Floating T>
  static Index gradient_scratch_bytes(const Attention<T>& a) {
    return backward_bytes<T>(a);
  }

  template <Floating T>
  static void differentiate(Queue& queue, const Attention<T>& a, const AttentionGradients<T>& gradients,
                            std::byte* workspace) {
    BumpAllocator carver(workspace);
    BlockedAttentionGradient<T>(carver, a).run(queue, a, gradients);
  }

  template <Floating To, Floating From>
  static void copy_heads(Queue& queue, const HeadCounts& n, const Heads<To>& to, const Heads<const From>& from) {
    copy_matrices<To, From>(queue, n.batch, n.heads, {to, 1, 0, n.tokens, n.length}, {from, 1, 0, n.tokens, n.length},
                            false);
  }
};

}  // namespace gpu::attention

template <>
struct AttentionKernels<Cuda> : gpu::attention::Kernels {};

}  // namespace typeshard::detail
