// The GPU's attention kernels, under the names by which every device offers them.
#pragma once

#include <cstddef>

#include "typeshard/cuda/attention_blocked.hpp"

namespace typeshard::detail::gpu::attention {

// A few queries leave tensor cores nothing to do, and packing the keys for them would cost more than attending.
template <Floating T>
class FewRowsAttention {
 public:
  static bool suits(const AttentionSizes& n) { return n.rows() <= few_query_rows; }

  FewRowsAttention(const AttentionSizes& n, Carver& scratch)
      : tile_{n, 0, n.rows(), 0, n.keys}, spans_{ceil_div(n.keys, span_keys), n.value_dim, nullptr, nullptr} {
    spans_.totals = scratch.take<Exponentials<Wide<T>>>(spans_.count * tile_.lines());
    spans_.sums = scratch.take<Wide<T>>(spans_.count * tile_.lines() * n.value_dim);
  }

  template <Floating K>
  void run(Queue& queue, const Attention<T, K>& a, const Attended<T>& result) const {
    run_blocks(stream_of(queue), attend_span_kernel<T, K>, grid_of(spans_.count * tile_.lines()), span_keys, tile_, a.q,
               a.k, a.v, spans_);
    join_spans(queue, tile_, spans_, result);
  }

 private:
  ScoreTile tile_;
  Spans<Wide<T>> spans_;
};

// `attend` and `differentiate` are given at least one query, and values of at least one element.
struct AttentionKernels {
  template <Floating T, Floating K>
  static Index scratch_bytes(const Attention<T, K>& a, const Attended<T>& /*result*/) {
    return FewRowsAttention<T>::suits(a) ? bytes_for<FewRowsAttention<T>>(a) : bytes_for<BlockedAttention<T>>(a);
  }

  template <Floating T, Floating K>
  static void attend(Queue& queue, const Attention<T, K>& a, const Attended<T>& result, std::byte* scratch) {
    Carver carver(scratch);
    if (FewRowsAttention<T>::suits(a)) {
      FewRowsAttention<T>(a, carver).run(queue, a, result);
    } else {
      BlockedAttention<T>(a, carver).run(queue, a, result);
    }
  }

  template <Floating T>
  static Index gradient_scratch_bytes(const Attention<T>& a) {
    return bytes_for<BlockedAttentionGradient<T>>(a);
  }

  // There is at least one key.
  template <Floating T>
  static void differentiate(Queue& queue, const Attention<T>& a, const AttentionGradients<T>& gradients,
                            std::byte* scratch) {
    Carver carver(scratch);
    BlockedAttentionGradient<T>(a, carver).run(queue, a, gradients);
  }

  template <Floating T>
  static void dot_rows(Queue& queue, Index rows, Index length, Wide<T>* out, const T* a, const T* b) {
    run_blocks(stream_of(queue), dot_rows_kernel<T>, grid_of(rows), warp_threads, rows, length, out, a, b);
  }

  template <Floating V>
  static void add(Queue& queue, Index count, V* sum, const V* term) {
    run_items(stream_of(queue), add_term_kernel<V>, count, count, sum, term);
  }

  template <Floating To, Floating From>
  static void copy_heads(Queue& queue, const HeadCounts& n, const Heads<To>& to, const Heads<const From>& from) {
    copy_matrices<To, From>(queue, n.batch, n.heads, {to, 1, 0, n.tokens, n.length}, {from, 1, 0, n.tokens, n.length},
                            false);
  }

 private:
  template <class Method>
  static Index bytes_for(const AttentionSizes& n) {
    Carver counter(nullptr);
    [[maybe_unused]] const Method method(n, counter);
    return counter.bytes();
  }
};

}  // namespace typeshard::detail::gpu::attention
