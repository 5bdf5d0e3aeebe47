// What one core can do at best: multiply and add in its registers, and read memory.
#pragma once

#include <cstdint>
#include <typeshard/typeshard.hpp>

namespace bench {

namespace cpu = typeshard::detail::cpu;

struct MultiplyInRegisters {
  template <int Bytes>
  TYPESHARD_INLINE static float run(double flops, float factor) {
    constexpr int width = Bytes / 4;
    constexpr int chains = cpu::vector_registers(Bytes) == 32 ? 16 : 12;
    cpu::Vec<float, width> sums[chains];
    TYPESHARD_UNROLL
    for (int i = 0; i < chains; ++i) sums[i] = cpu::broadcast<width>(factor + static_cast<float>(i));
    const auto factors = cpu::broadcast<width>(factor);
    for (auto steps = static_cast<std::int64_t>(flops / (2 * chains * width)); steps > 0; --steps) {
      TYPESHARD_UNROLL
      for (int i = 0; i < chains; ++i) sums[i] = sums[i] * factors + factors;
    }
    TYPESHARD_UNROLL
    for (int i = 1; i < chains; ++i) sums[0] += sums[i];
    return cpu::horizontal_sum(sums[0]);
  }
};

struct ReadOnce {
  template <int Bytes>
  TYPESHARD_INLINE static float run(const float* data, std::int64_t count) {
    constexpr int width = Bytes / 4;
    constexpr int streams = 4;
    const std::int64_t length = count / streams;
    cpu::Vec<float, width> sums[streams] = {};
    for (std::int64_t i = 0; i + width <= length; i += width) {
      TYPESHARD_UNROLL
      for (int s = 0; s < streams; ++s) {
        cpu::prefetch(data + s * length + i, 1024);
        sums[s] += cpu::load<width>(data + s * length + i);
      }
    }
    return cpu::horizontal_sum(sums[0] + sums[1] + sums[2] + sums[3]);
  }
};

// Hides an operand from the optimiser, and keeps a result.
inline volatile float opaque = 0.5F;
inline volatile float kept = 0;

/// Does `flops` operations as independent fused multiply-adds of the widest vectors.
inline void multiply_in_registers(double flops) { kept = cpu::dispatch<MultiplyInRegisters>(flops, float{opaque}); }

inline void read_once(const float* data, std::int64_t count) { kept = cpu::dispatch<ReadOnce>(data, count); }

}  // namespace bench
