// Keeps memory busy while a thread waits for another. Decoding reads the same weights in the same order for every
// token, so the thread prefetches those that followed its latest ones the last time.
#pragma once

#include <cstdint>

#include "typeshard/core/fixed_array.hpp"
#include "typeshard/core/index.hpp"

namespace typeshard::detail {

// It never reads what it points to, which may have been freed: a prefetch does not fault.
class ReadAhead {
 public:
  // Called by a kernel whose pace memory sets.
  [[gnu::noinline]] void note(const void* weights, Index bytes) {
    if (successors_.size() == 0) successors_.grow_to(1U << slot_bits);
    const auto start = reinterpret_cast<std::uintptr_t>(weights);
    successor_of(latest_) = {start, bytes};
    latest_ = chain_ = start;
    left_ = 0;
    room_ = most_bytes;
  }

  // Prefetches a few lines. Returns false if there are none left to.
  bool step() {
    if (left_ <= 0) {
      if (room_ <= 0) return false;
      const Span next = successor_of(chain_);
      chain_ = next_ = next.start;
      left_ = min(next.bytes, room_);
      room_ = left_ > 0 ? room_ - left_ : 0;
    }
    for (int line = 0; line < 8 && left_ > 0; ++line, next_ += 64, left_ -= 64)
      __builtin_prefetch(reinterpret_cast<const void*>(next_), 0, 2);  // NOLINT(performance-no-int-to-ptr)
    return true;
  }

 private:
  // They must stay in the second-level cache until they are read.
  static constexpr Index most_bytes = Index{384} << 10;
  static constexpr unsigned slot_bits = 11;

  struct Span {
    std::uintptr_t start;
    Index bytes;
  };

  // Two weights that share a slot only spoil each other's guess.
  Span& successor_of(std::uint64_t start) { return successors_[start * 0x9e3779b97f4a7c15U >> (64 - slot_bits)]; }

  std::uintptr_t latest_ = 0, chain_ = 0, next_ = 0;
  Index left_ = 0, room_ = 0;
  FixedArray<Span> successors_;
};

inline thread_local ReadAhead read_ahead;

}  // namespace typeshard::detail
