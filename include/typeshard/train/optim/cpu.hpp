// The CPU's optimizer kernels: sums of squares, and updates that read and write each element once.
#pragma once

#include "typeshard/backend/cpu/map.hpp"
#include "typeshard/backend/cpu/shares.hpp"
#include "typeshard/train/optim/arguments.hpp"

namespace typeshard::detail {
namespace cpu {

// In double, where the square of no float overflows.
struct SumOfSquares {
  template <int Bytes, Element T>
  TYPESHARD_INLINE static double run(const T* x, Index count) {
    constexpr int w = Bytes / 8;
    using Doubles = Vec<double, w>;
    Doubles even{};
    Doubles odd{};
    Index i = 0;
    for (; i + Index{2} * w <= count; i += Index{2} * w) {
      const auto a = __builtin_convertvector(load<w>(x + i), Doubles);
      const auto b = __builtin_convertvector(load<w>(x + i + w), Doubles);
      even += a * a;
      odd += b * b;
    }
    double total = horizontal_sum(even + odd);
    for (; i < count; ++i) total += convert<double>(x[i]) * convert<double>(x[i]);
    return total;
  }
};

template <Floating T>
struct UpdatePiece {
  // By value, so that no store can be taken to change the rule.
  template <int Bytes, class Rule>
  TYPESHARD_INLINE static void run(const Update<Rule> piece, Index begin, Index end) {
    constexpr int w = width<Bytes, T>;
    using V = Vec<Wide<T>, w>;
    auto* weights = static_cast<T*>(piece.weight);
    const auto* gradients = static_cast<const T*>(piece.gradient);
    auto* masters = Half<T> ? static_cast<Wide<T>*>(piece.master) : nullptr;
    auto* firsts = static_cast<Wide<T>*>(piece.first);
    auto* seconds = static_cast<Wide<T>*>(piece.second);
    for (Index i = begin; i < end; i += w) {
      const Index left = end - i;
      V weight = load_next<w>(weights + i, left);
      if constexpr (Half<T>) {
        if (masters != nullptr) {
          const V master = load_next<w>(masters + i, left);
          weight = decode<T, w>(encode<T, w>(master)) == weight ? master : weight;
        }
      }
      if (gradients != nullptr) {
        V first{};
        V second{};
        if (firsts != nullptr) first = load_next<w>(firsts + i, left);
        if (seconds != nullptr) second = load_next<w>(seconds + i, left);
        const V gradient = load_next<w>(gradients + i, left) * static_cast<Wide<T>>(piece.rule.scale);
        piece.rule.apply(weight, gradient, first, second);
        if (firsts != nullptr) store_next<w>(firsts + i, left, first);
        if (seconds != nullptr) store_next<w>(seconds + i, left, second);
        store_next<w>(weights + i, left, weight);
      }
      if (masters != nullptr) store_next<w>(masters + i, left, weight);
    }
  }
};

}  // namespace cpu

template <>
struct OptimizerKernels<Cpu> {
  template <Floating T>
  static void add_squares(Queue& /*queue*/, std::span<const Elements> pieces, double* total) {
    for (const Elements& piece : pieces) {
      const auto* x = static_cast<const T*>(piece.data);
      const cpu::Chunks<double> parts(
          piece.count, [x](Index first, Index length) { return cpu::dispatch<cpu::SumOfSquares>(x + first, length); });
      for (Index part = 0; part < parts.count; ++part) *total += parts.results[part];
    }
  }

  template <Floating T, class Rule>
  static void update(Queue& /*queue*/, std::span<const Update<Rule>> pieces) {
    if constexpr (cpu::is_host_pass) {
      for (const Update<Rule>& piece : pieces) {
        cpu::in_parallel(piece.count, cpu::least_share / 4,
                         [&](Index begin, Index end) { cpu::dispatch<cpu::UpdatePiece<T>>(piece, begin, end); });
      }
    }
  }
};

}  // namespace typeshard::detail
