// The CPU's kernel for rotating heads, a vector at a time.
#pragma once

#include <concepts>
#include <utility>

#include "typeshard/attention/rope.hpp"

namespace typeshard::detail {
namespace cpu {

// All the heads of one token. Its cosines and sines have the type of the arithmetic.
struct RotateToken {
  template <int Bytes, Floating T>
  TYPESHARD_INLINE static void run(const RotateHeads<T>* p, const Wide<T>* cosines, T* out, const T* x) {
    constexpr int w = width<Bytes, T>;
    const Index length = p->length;
    const bool is_halved = p->pairs == RopePairs::halves;
    const Index run = is_halved ? length / 2 : length;
    const auto direction = static_cast<Wide<T>>(p->direction);
    for (Index head = 0; head < p->heads; ++head, out += length, x += length) {
      for (Index start = 0; start < length; start += run) {
        for (Index i = start, left = run; left > 0; i += w, left -= w) {
          const auto own = load_next<w>(x + i, left);
          const auto partner =
              is_halved ? load_next<w>(x + (start == 0 ? i + run : i - run), left) : swap_neighbours(own);
          const auto sines = load_next<w>(cosines + length + i, left) * direction;
          store_next<w>(out + i, left, own * load_next<w>(cosines + i, left) + partner * sines);
        }
      }
    }
  }

  template <Vector V>
  TYPESHARD_INLINE static V swap_neighbours(const V& x) {
    V evens = x;
    V odds = x;
    exchange_runs<1>(evens, odds, std::make_integer_sequence<int, lanes<V>>{});
    exchange_runs<1>(odds, evens, std::make_integer_sequence<int, lanes<V>>{});
    return odds;
  }
};

}  // namespace cpu

template <Floating T>
void launch_kernel(Cpu /*device*/, Queue& /*queue*/, const RotateHeads<T>& p) {
  const Index each = p.heads * p.length;
  cpu::in_parallel(p.batch * p.tokens, ceil_div(cpu::least_share, each), [&](Index begin, Index end) {
    const FixedArray<double> widened(std::same_as<T, double> ? to_size(2 * p.length) : 0);
    for (Index i = begin; i < end; ++i) {
      const float* row = p.table + i % p.tokens * 2 * p.length;
      if constexpr (std::same_as<T, double>) {
        for (double& entry : widened) entry = *row++;
        cpu::dispatch<cpu::RotateToken>(&p, widened.begin(), p.out + i * each, p.x + i * each);
      } else {
        cpu::dispatch<cpu::RotateToken>(&p, row, p.out + i * each, p.x + i * each);
      }
    }
  });
}

}  // namespace typeshard::detail
