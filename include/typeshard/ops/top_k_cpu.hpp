// The CPU's kernels for `top_k`.
#pragma once

#include "typeshard/backend/cpu/kernels.hpp"
#include "typeshard/ops/top_k.hpp"

namespace typeshard::detail {

// Keeps the best k of what it is offered, in a heap whose top is the worst of them. <algorithm> has no way to replace
// a heap's top in one pass.
template <class T>
class TopKHeap {
 public:
  TopKHeap(Candidate<T>* heap, Index k) : heap_(heap), k_(k) {
    for (Index i = 0; i < k; ++i) heap[i] = {T{}, -1};
  }

  void offer(const Candidate<T>& candidate) {
    if (candidate.beats(heap_[0])) replace_top(candidate, k_);
  }

  // Of consecutive indices, which come after all that were offered so far.
  template <Element X>
  void offer(const X* values, Index count, Index first) {
    constexpr Index run = 32;
    for (Index i = 0; i < count; i += run) {
      // Compilers vectorise this test, and most runs end with it.
      int may_beat = i + run > count || heap_[0].index < 0;
      if (may_beat == 0) {
        const T worst = heap_[0].value;
        for (Index j = 0; j < run; ++j) may_beat |= static_cast<T>(values[i + j]) <= worst ? 0 : 1;
      }
      for (Index j = i; may_beat != 0 && j < min(i + run, count); ++j) offer({values[j], first + j});
    }
  }

  // Best first.
  void sort() {
    for (Index size = k_ - 1; size > 0; --size) {
      const Candidate<T> last = heap_[size];
      heap_[size] = heap_[0];
      replace_top(last, size);
    }
  }

 private:
  void replace_top(const Candidate<T>& candidate, Index size) {
    Index hole = 0;
    for (Index child = 1; child < size; hole = child, child = 2 * child + 1) {
      if (child + 1 < size && heap_[child].beats(heap_[child + 1])) ++child;
      if (!candidate.beats(heap_[child])) break;
      heap_[hole] = heap_[child];
    }
    heap_[hole] = candidate;
  }

  Candidate<T>* heap_;
  Index k_;
};

template <Element T>
void launch_kernel(Cpu /*device*/, Queue& /*queue*/, const LocalTopK<T>& p) {
  cpu::share_rows(p.rows.count, 4 * p.rows.length, [=](Index row) {
    TopKHeap<Wide<T>> best(p.out + row * p.k, p.k);
    best.offer(p.x + row * p.rows.length, p.rows.length, p.rows.offset);
    best.sort();
  });
}

template <Element T>
void launch_kernel(Cpu /*device*/, Queue& /*queue*/, const MergeTopK<T>& p) {
  T* values = p.values;
  Index* indices = p.indices;
  const FixedArray<Candidate<Wide<T>>> merged(to_size(p.k));
  for (Index row = 0; row < p.rows; ++row) {
    TopKHeap<Wide<T>> best(merged.begin(), p.k);
    for (Index part = 0; part < p.parts; ++part) {
      for (Index i = 0; i < p.k; ++i) best.offer(p.candidates[(part * p.rows + row) * p.k + i]);
    }
    best.sort();
    for (const auto& [value, index] : merged) {
      *values++ = static_cast<T>(value);
      *indices++ = index;
    }
  }
}

}  // namespace typeshard::detail
