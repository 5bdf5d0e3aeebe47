// The CPU's kernels for rotary position embeddings.
#pragma once

#include <concepts>
#include <utility>

#include "typeshard/attention/arguments.hpp"
#include "typeshard/backend/cpu/fold.hpp"
#include "typeshard/backend/cpu/gemm_pack.hpp"
#include "typeshard/backend/cpu/shares.hpp"
#include "typeshard/core/device.hpp"
#include "typeshard/core/fixed_array.hpp"

namespace typeshard::detail::cpu {

// All the heads of one token. Its cosines and sines have the type of the arithmetic.
struct TurnHeads {
  template <int Bytes, Floating T>
  TYPESHARD_INLINE static void run(const Turn* turn, const Wide<T>* cosines, T* out, const T* x) {
    constexpr int w = width<Bytes, T>;
    const Index length = turn->counts.length;
    const bool is_halved = turn->pairs == RopePairs::halves;
    const Index run = is_halved ? length / 2 : length;
    const auto direction = static_cast<Wide<T>>(turn->direction);
    for (Index head = 0; head < turn->counts.heads; ++head, out += length, x += length) {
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

struct RopeKernels {
  // The frequencies are on the host. As in transformers, an angle is rounded to fp32 before its sine is taken.
  template <Integer Id>
  static void tabulate(Queue& /*queue*/, Index tokens, Index head_dim, RopePairs pairs, const float* frequencies,
                       float amplitude, float* table, const Id* positions) {
    // A sine and a cosine take as long as some tens of elements of any other kernel.
    share_rows(tokens, 32 * head_dim, [=](Index token) {
      for (Index pair = 0; pair < head_dim / 2; ++pair) {
        const float angle = static_cast<float>(positions[token]) * frequencies[pair];
        set_rotation(table + token * 2 * head_dim, head_dim, rope_pair(pairs, pair, head_dim),
                     __builtin_cosf(angle) * amplitude, __builtin_sinf(angle) * amplitude);
      }
    });
  }

  // x is [batch, tokens, heads, length], and not empty.
  template <Floating T>
  static void rotate(Queue& /*queue*/, const Turn& turn, T* out, const T* x) {
    const HeadCounts& n = turn.counts;
    const Index each = n.heads * n.length;
    in_parallel(n.batch * n.tokens, ceil_div(least_share, each), [&](Index begin, Index end) {
      const FixedArray<double> widened(std::same_as<T, double> ? to_size(2 * n.length) : 0);
      for (Index i = begin; i < end; ++i) {
        const float* row = turn.table + i % n.tokens * 2 * n.length;
        if constexpr (std::same_as<T, double>) {
          for (double& entry : widened) entry = *row++;
          dispatch<TurnHeads>(&turn, widened.begin(), out + i * each, x + i * each);
        } else {
          dispatch<TurnHeads>(&turn, row, out + i * each, x + i * each);
        }
      }
    });
  }
};

}  // namespace typeshard::detail::cpu
