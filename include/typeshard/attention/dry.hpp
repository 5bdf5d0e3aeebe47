// Attention in a dry run, with the workspace and the memory traffic of the device that it stands for.
#pragma once

#include <cstddef>

#include "typeshard/attention/cpu.hpp"
#include "typeshard/attention/cuda_workspace.hpp"
#include "typeshard/backend/cpu/kernels.hpp"
#include "typeshard/backend/dry/queue.hpp"

namespace typeshard::detail::dry {

// As with products, the kernels take their workspace themselves.
struct AttentionKernels {
  static Index scratch_bytes(const AttentionSizes& /*a*/, const auto& /*result*/) { return 0; }
  static Index gradient_scratch_bytes(const AttentionSizes& /*a*/) { return 0; }

  template <Floating T, Floating K>
  static void attend(Queue& queue, const Attention<T, K>& a, const Attended<T>& result, std::byte* /*workspace*/) {
    DryQueue& dry = accounts(queue);
    dry.use_workspace(dry.hardware().is_gpu ? gpu::attention::forward_bytes<T>(a)
                                            : Kernels<Cpu>::Attention::scratch_bytes(a, result));
    work<T, K>(dry, a, a.head_dim + a.value_dim, 1);
  }

  // The scores are worked out again, and then four products give the gradients.
  template <Floating T>
  static void differentiate(Queue& queue, const Attention<T>& a, const AttentionGradients<T>& /*gradients*/,
                            std::byte* /*workspace*/) {
    DryQueue& dry = accounts(queue);
    dry.use_workspace(dry.hardware().is_gpu ? gpu::attention::backward_bytes<T>(a)
                                            : Kernels<Cpu>::Attention::gradient_scratch_bytes(a));
    work<T, T>(dry, a, 3 * a.head_dim + 2 * a.value_dim, 2);
  }

  static void dot_rows(Queue& q, Index rows, Index length, auto* /*out*/, auto* a, auto* b) {
    pass(q, rows * length, a, b);
  }
  static void add(Queue& q, Index count, auto* sum, auto* term) { pass(q, count, sum, sum, term); }
  static void copy_heads(Queue& q, const HeadCounts& n, const auto& to, const auto& from) {
    pass(q, n.batch * n.tokens * n.heads * n.length, to.data, from.data);
  }

 private:
  // `length` multiplications for each pair of a query and a key. A GPU also writes `tiles` matrices of scores to its
  // memory, in two types each, and reads them back.
  template <Floating T, Floating K>
  static void work(DryQueue& dry, const AttentionSizes& n, Index length, Index tiles) {
    const double pairs = dry.pairs().count(n) * static_cast<double>(n.batch * n.heads * n.group);
    const Index operands = n.batch * n.heads * length * (n.rows() * Index{sizeof(T)} + n.keys * Index{sizeof(K)});
    dry.compute(2 * pairs * static_cast<double>(length), static_cast<double>(operands));
    if (!dry.hardware().is_gpu || gpu::attention::has_few_rows(n)) return;
    dry.compute(0, pairs * static_cast<double>(2 * tiles * Index{sizeof(Wide<T>) + sizeof(T)}));
  }
};

}  // namespace typeshard::detail::dry
