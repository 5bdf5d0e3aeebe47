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

// The two elements of a head that are rotated together. Pairs past `rotary_dim` are neighbours.
struct RopePair {
  Index first, second;

  TYPESHARD_KERNEL RopePair(RopePairs pairs, Index pair, Index rotary_dim) : first(2 * pair), second(first + 1) {
    if (pairs == RopePairs::adjacent || first >= rotary_dim) return;
    first = pair;
    second = pair + rotary_dim / 2;
  }
};

// For each token and each of pairs [first, first + count). The table [tokens, 2, head_dim] holds each element's cosine,
// and the signed sine by which its partner is multiplied. The frequencies travel in the functor, since a CUDA graph
// refuses a copy from the host.
struct FillRopeTable {
  static constexpr int max_pairs = 128;

  Index head_dim, rotary_dim, first, count;
  RopePairs pairs;
  float attention_factor;
  float frequencies[max_pairs];

  template <Integer Id>
  TYPESHARD_KERNEL void operator()(Index item, float* table, const Id* positions) const {
    const RopePair pair(pairs, first + item % count, rotary_dim);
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
  Index batch, tokens, heads, length, rotary_dim;
  // Of the table: the tokens, or those of every sequence.
  Index table_rows;
  RopePairs pairs;
  // -1 rotates back, which is also the gradient.
  float direction;
  const float* table;
  const T* x;
  T* out;

  // A row is all the pairs of one token.
  template <class Row>
  TYPESHARD_KERNEL void operator()(const Row& row) const {
    const float* rotation = table + row.index % table_rows * 2 * length;
    const auto per_head = static_cast<unsigned>(length / 2);
    for (Index item = row.thread(); item < row.length; item += Row::threads) {
      const Index head = item / per_head;
      const RopePair pair(pairs, item - head * per_head, rotary_dim);
      const Index at = (row.index * heads + head) * length;
      const Wide<T> cosine = rotation[pair.first];
      const Wide<T> sine = rotation[length + pair.second] * direction;
      const Wide<T> first = x[at + pair.first];
      const Wide<T> second = x[at + pair.second];
      out[at + pair.first] = convert<T>(pair.first < rotary_dim ? first * cosine - second * sine : first);
      out[at + pair.second] = convert<T>(pair.first < rotary_dim ? second * cosine + first * sine : second);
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
    const Index run = is_halved ? p->rotary_dim / 2 : p->rotary_dim;
    const auto direction = static_cast<Wide<T>>(p->direction);
    for (Index head = 0; head < p->heads; ++head, out += length, x += length) {
      for (Index i = p->rotary_dim; i < length; ++i) out[i] = x[i];
      for (Index start = 0; start < p->rotary_dim; start += run) {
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
      const float* row = p.table + i % p.table_rows * 2 * p.length;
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
  static constexpr OpTraits traits{.takes_any_split = true};
  static constexpr Index max_head_dim = Index{1} << 16;

  Index head_dim;
  RopeOptions options;

  Index rotary_dim() const { return options.rotary_dim != 0 ? options.rotary_dim : head_dim; }
  Digest digest(const OpCall& /*call*/) const {
    const auto bytes = static_cast<Index>(options.divisors.size_bytes());
    return bytes == 0 ? digest_of_members(*this) : mix_bytes(digest_of_members(*this), options.divisors.data(), bytes);
  }

  // positions [tokens] or [batch, tokens] give a table with two more dimensions, [2, head_dim].
  constexpr InferResult rule(const Layout& positions) const {
    if (!is_one_of(positions.dtype, kinds::integer)) return rules::refuse_floating(positions.dtype);
    if (positions.dims != 1 && positions.dims != 2) return rules::refuse_dims(positions, positions.dims < 1 ? 1 : 2);
    if (const InferResult outcome = rules::pointwise(positions, Role::opaque, false); !outcome.ok()) return outcome;
    Layout table = as_type(positions, DType::f32);
    table.extent[table.dims++] = 2;
    table.extent[table.dims++] = head_dim;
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
                         rotary_dim(),
                         first,
                         detail::min(FillRopeTable::max_pairs, head_dim / 2 - first),
                         options.pairs,
                         rope_attention_factor(options),
                         {}};
      for (Index i = 0; i < fill.count && 2 * (first + i) < rotary_dim(); ++i) {
        fill.frequencies[i] = rope_frequency(options, first + i, rotary_dim());
        if (!options.divisors.empty()) fill.frequencies[i] /= options.divisors[to_size(first + i)];
      }
      ctx.for_each(fill, positions.numel() * fill.count, table, positions);
    }
  }

  TYPESHARD_COLD void require_options(const Array& positions, const CallSite& site) const {
    const Rank& rank = described(positions, site).rank();
    if (head_dim < 0 || head_dim % 2 != 0 || head_dim > max_head_dim) {
      fail_on(rank.index(), site, "typeshard: RoPE rotates pairs, so head_dim is even, and from 0 to 65536",
              join({"given ", head_dim}));
    }
    if (rotary_dim() < 0 || rotary_dim() % 2 != 0 || rotary_dim() > head_dim) {
      fail_on(rank.index(), site, "typeshard: RoPE's rotary_dim is even, and from 0 to head_dim",
              join({"given ", rotary_dim()}));
    }
    if (const auto count = static_cast<Index>(options.divisors.size()); count != 0 && count != rotary_dim() / 2) {
      fail_on(rank.index(), site, "typeshard: RoPE's divisors are one for each rotated pair",
              join({"given ", count, " for ", rotary_dim() / 2}));
    }
    if (const char* problem = rope_problem(options)) fail_on(rank.index(), site, join({"typeshard: RoPE's ", problem}));
  }
};

/// Tensor, the rotation's table.
struct rope {
  static constexpr const char* name = "rope";
  static constexpr OpTraits traits{.takes_any_split = true};

  RopePairs pairs;
  Index rotary_dim = 0;

  // x is [batch, tokens, ..., head_dim].
  static constexpr Aligned rule(const Layout& x, const Layout& table) {
    if (!is_floating(x.dtype)) return rules::refuse_integer(x.dtype);
    if (x.dims < 3) return rules::refuse_dims(x, 3);
    if (table.dims != 3 && table.dims != 4) return rules::refuse_dims(table, 3);
    Pattern pattern;
    pattern.dtype = x.dtype;
    pattern.add(x, Role::factor, 0);
    Operand& rotation = pattern.add(table, Role::opaque, 4 - table.dims);
    rotation.label[table.dims - 2] = x.dims;
    rotation.label[table.dims - 1] = x.dims - 1;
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
    const RotateHeads<T> kernel{x.extent(0),
                                x.extent(1),
                                product(x->box.extent, 2, x.dims() - 1),
                                x.extent(-1),
                                rotary_dim != 0 ? detail::min(rotary_dim, x.extent(-1)) : x.extent(-1),
                                product(table->box.extent, 0, table.dims() - 2),
                                pairs,
                                direction,
                                table.data(),
                                x.data(),
                                y.data()};
    if (y.numel() > 0) run_kernel<D>(ctx->queue(), kernel);
  }
};

}  // namespace op

/// The sines and cosines of some positions, which `rope_rotation` works out once for all layers and heads.
template <detail::AnyTensor Table>
struct RopeRotation {
  /// float [positions..., 2, head_dim], split as the positions were.
  Table table;
  RopePairs pairs = RopePairs::halves;
  Index rotary_dim = 0;
};

/// The `RopeRotation` at integer positions [tokens] or [batch, tokens], which count from the start of a whole sequence
/// or document. No communication.
template <detail::AnyTensor Positions>
auto rope_rotation(const Positions& positions, Index head_dim, const RopeOptions& options = {},
                   detail::SourceLocation where = {}) {
  const op::rope_rotation operation{head_dim, options};
  operation.require_options(array_of(positions), {op::rope_rotation::name, where});
  auto table = detail::call_op(where, operation, positions);
  return RopeRotation<decltype(table)>{std::move(table), options.pairs, options.rotary_dim};
}

/// Rotates each head of x [batch, tokens, ..., head_dim] by its token's rotation. Any dimension but the last may be
/// split, and x may be `Partial<Sum>`. No communication.
template <detail::AnyTensor X, detail::AnyTensor Table>
auto rope(const X& x, const RopeRotation<Table>& rotation, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::rope{rotation.pairs, rotation.rotary_dim}, x, rotation.table);
}

}  // namespace typeshard
