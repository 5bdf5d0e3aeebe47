// What moving tensors on the CPU takes: its queue, and the reduction of terms. It brings in no compute kernels.
#pragma once

#include <cstddef>
#include <memory>

#include "typeshard/backend/cpu/fold.hpp"
#include "typeshard/backend/cpu/queue.hpp"
#include "typeshard/core/device.hpp"

namespace typeshard::detail {
namespace cpu {

// 16-bit terms are summed in fp32 and rounded once.
template <Element T, Reduction Op>
struct CombineTerms {
  template <int Bytes>
  TYPESHARD_INLINE static void run(T* result, const std::byte* const* terms, int parts, Index first, Index count) {
    constexpr int w = width<Bytes, T>;
    const T* a = reinterpret_cast<const T*>(terms[0]) + first;
    const T* b = reinterpret_cast<const T*>(terms[1]) + first;
    Index i = 0;
    // The usual case, without a branch.
    for (const Index end = parts == 2 ? count - w : -1; i <= end; i += w) {
      store<w>(result + i, fold<Op>(load<w>(a + i), load<w>(b + i)));
    }
    for (; i < count; i += w) {
      auto total = fold<Op>(load_next<w>(a + i, count - i), load_next<w>(b + i, count - i));
      for (int part = 2; part < parts; ++part) {
        total = fold<Op>(total, load_next<w>(reinterpret_cast<const T*>(terms[part]) + first + i, count - i));
      }
      store_next<w>(result + i, count - i, total);
    }
  }
};

}  // namespace cpu

template <>
struct Backend<Cpu> {
  static std::unique_ptr<Queue> make_queue() { return std::unique_ptr<Queue>(new cpu::HostQueue); }

  template <Element T, Reduction Op>
  static void combine(std::byte* result, const std::byte* const* terms, int parts, Index first, Index count) {
    cpu::dispatch<cpu::CombineTerms<T, Op>>(reinterpret_cast<T*>(result), terms, parts, first, count);
  }
};

}  // namespace typeshard::detail
