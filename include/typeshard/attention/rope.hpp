// Rotary position embeddings: a table of cosines and sines for some positions, and the rotation of heads by it.
#pragma once

#include <concepts>
#include <utility>

#include "typeshard/attention/rope_frequencies.hpp"
#include "typeshard/attention/rules.hpp"
#include "typeshard/backend/cpu/kernels.hpp"
#include "typeshard/ops/op.hpp"

namespace typeshard {
namespace detail {

// The two elements of a head that are rotated together.
struct RopePair {
  Index first, second;

  TYPESHARD_KERNEL RopePair(RopePairs pairs, Index pair, Index head_dim)
      : first(pairs == RopePairs::halves ? pair : 2 * pair),
        second(first + (pairs == RopePairs::halves ? head_dim / 2 : 1)) {}
};

// For each token and each of pairs [first, first + count). The table [tokens, 2, head_dim] holds each element's cosine,
// and the signed sine by which its partner is multiplied. The frequencies travel in the functor, since a CUDA graph
// refuses a copy from the host.
struct FillRopeTable {
  static constexpr int max_pairs = 128;

  Index head_dim, first, count;
  RopePairs pairs;
  float attention_factor;
  float frequencies[max_pairs];

  template <Integer Id>
  TYPESHARD_KERNEL void operator()(Index item, float* table, const Id* positions) const {
    const RopePair pair(pairs, first + item % count, head_dim);
    // As in transformers, an angle is rounded to fp32 before its sine is taken.
    const Id position = positions[item / count];
    const float angle = static_cast<float>(position) * frequencies[item % count];
    float* row = table + item / count * 2 * head_dim;
    row[pair.first] = row[pair.second] = math::cos(angle) * attention_factor;
    row[head_dim + pair.second] = math::sin(angle) * attention_factor;
    row[head_dim + pair.first] = -row[head_dim + pair.second];
  }
};

// x is [batch, tokens, heads, length], and not empty. The CPU has a tuned form, below.
template <Floating T>
struct RotateHeads {
  Index batch, tokens, heads, length;
  RopePairs pairs;
  // -1 rotates back, which is also the gradient.
  float direction;
  const float* table;
  const T* x;
  T* out;

  // A row is all the pairs of one token.
  template <class Row>
  TYPESHARD_KERNEL void operator()(const Row& row) const {
    const float* rotation = table + row.index % tokens * 2 * length;
    const auto per_head = static_cast<unsigned>(length / 2);
    for (Index item = row.thread(); item < row.length; item += Row::threads) {
      const Index head = item / per_head;
      const RopePair pair(pairs, item - head * per_head, length);
      const Index at = (row.index * heads + head) * length;
      const Wide<T> cosine = rotation[pair.first];
      const Wide<T> sine = rotation[length + pair.second] * direction;
      const Wide<T> first = x[at + pair.first];
      const Wide<T> second = x[at + pair.second];
      out[at + pair.first] = convert<T>(first * cosine - second * sine);
      out[at + pair.second] = convert<T>(second * cosine + first * sine);
    }
  }
  template <Device D>
  void run(Queue& queue) const {
    Kernels<D>::for_each_row(queue, *this, batch * tokens, heads * length / 2);
  }
  Index bytes() const { return 2 * batch * tokens * heads * length * Index{sizeof(T)}; }
};

namespace cpu {

// Rotates all the heads of one token, a vector at a time. Its cosines and sines have the type of the arithmetic.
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

}  // namespace detail

namespace op {

/// Positions.
struct rope_rotation {
  static constexpr const char* name = "rope_rotation";
  static constexpr Index max_head_dim = Index{1} << 16;

  Index head_dim;
  RopeOptions options;

  // positions [tokens] give a table [tokens, 2, head_dim].
  constexpr InferResult rule(const Layout& positions) const {
    if (const Status status = rules::check_positions(positions); !status.ok()) return status;
    if (const InferResult outcome = rules::pointwise(positions, Role::opaque, false); !outcome.ok()) return outcome;
    const Layout table = with_shape(positions, DType::f32, {3, {positions.extent[0], 2, head_dim}});
    if (!is_within_limit(table.extent, table.dims)) return Status{rule::too_large, {{Label::extent, head_dim}}};
    return table;
  }
  template <AnyTensor Positions>
  static constexpr InferResult infer() {
    return Traits<Positions>::is_refused ? Status{already_refused}
                                         : rope_rotation{dyn, {}}.rule(Traits<Positions>::declared);
  }

  template <Device D, Integer Id>
  void forward(const Context<D>& ctx, Out<float> table, In<Id> positions) const {
    for (Index first = 0; first < head_dim / 2; first += FillRopeTable::max_pairs) {
      FillRopeTable fill{head_dim,
                         first,
                         detail::min(FillRopeTable::max_pairs, head_dim / 2 - first),
                         options.pairs,
                         rope_attention_factor(options),
                         {}};
      for (Index i = 0; i < fill.count; ++i) fill.frequencies[i] = rope_frequency(options, first + i, head_dim);
      ctx.for_each(fill, positions.numel() * fill.count, table, positions);
    }
  }

  TYPESHARD_COLD void require_options(const Array& positions, const CallSite& site) const {
    const Rank& rank = described(positions, site).rank();
    if (head_dim < 0 || head_dim % 2 != 0 || head_dim > max_head_dim) {
      fail_on(rank.index(), site, "typeshard: RoPE rotates pairs, so head_dim is even, and from 0 to 65536",
              join({"given ", head_dim}));
    }
    if (const char* problem = rope_problem(options)) fail_on(rank.index(), site, join({"typeshard: RoPE's ", problem}));
  }
};

/// Tensor, the rotation's table.
struct rope {
  static constexpr const char* name = "rope";

  RopePairs pairs;

  // x is [batch, tokens, ..., head_dim].
  static constexpr Aligned rule(const Layout& x, const Layout& table) {
    if (!is_floating(x.dtype)) return rules::refuse_integer(x.dtype);
    if (x.dims < 3) return rules::refuse_dims(x, 3);
    Pattern pattern;
    pattern.dtype = x.dtype;
    pattern.add(x, Role::factor, 0);
    Operand& rotation = pattern.add(table, Role::opaque, attention_dim::tokens);
    rotation.label[1] = x.dims;
    rotation.label[2] = x.dims - 1;
    pattern.whole = bit(x.dims - 1) | bit(x.dims);
    pattern.keep(0, x.dims);
    return pattern;
  }

  template <Device D, Floating T>
  auto forward(const Context<D>& ctx, Out<T> y, In<T> x, In<float> table) const {
    rotate(ctx, 1, y, x, table);
    return ctx.save_for_backward(table);
  }
  template <Device D, Floating T>
  void backward(const Context<D>& ctx, Out<T> dx, Out<float> /*none*/, In<T> dy, In<float> table) const {
    rotate(ctx, -1, dx, dy, table);
  }

  template <Device D, Floating T>
  void rotate(const Context<D>& ctx, float direction, Out<T> y, In<T> x, In<float> table) const {
    const RotateHeads<T> kernel{x.extent(0),  x.extent(1), product(x->box.extent, 2, x.dims() - 1),
                                x.extent(-1), pairs,       direction,
                                table.data(), x.data(),    y.data()};
    if (y.numel() > 0) run_kernel<D>(ctx->queue(), kernel);
  }
};

}  // namespace op

/// The sines and cosines of some positions, which `rope_rotation` works out once for all layers and heads.
template <detail::AnyTensor Table>
struct RopeRotation {
  /// float [tokens, 2, head_dim], split as the positions were.
  Table table;
  RopePairs pairs = RopePairs::halves;
};

/// The `RopeRotation` at integer positions [tokens], which count from the start of the whole sequence. No
/// communication.
template <detail::AnyTensor Positions>
auto rope_rotation(const Positions& positions, Index head_dim, const RopeOptions& options = {},
                   detail::SourceLocation where = {}) {
  const op::rope_rotation operation{head_dim, options};
  operation.require_options(array_of(positions), {op::rope_rotation::name, where});
  auto table = detail::call_op(where, operation, positions);
  return RopeRotation<decltype(table)>{std::move(table), options.pairs};
}

/// Rotates each head of x [batch, tokens, ..., head_dim] by its token's rotation. Any dimension but the last may be
/// split, and x may be `Partial<Sum>`. No communication.
template <detail::AnyTensor X, detail::AnyTensor Table>
auto rope(const X& x, const RopeRotation<Table>& rotation, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::rope{rotation.pairs}, x, rotation.table);
}

}  // namespace typeshard
