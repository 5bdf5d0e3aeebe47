// Dropout. The mask depends only on the key and the global index, so any mesh gives the same one.
#pragma once

#include "typeshard/core/random.hpp"
#include "typeshard/ops/op.hpp"

namespace typeshard {
namespace op {

struct dropout {
  static constexpr const char* name = "dropout";
  static constexpr OpTraits traits{.is_pointwise = true};

  double p;
  Key key;

  // Drops an element whose random word is under `threshold`, and scales the others.
  template <std::floating_point V>
  struct KeepOrDrop {
    std::uint64_t seed;
    Index threshold;
    V scale;
    Index block = -1;
    RandomWords words{};

    TYPESHARD_KERNEL V operator()(Index index, V x) {
      if (index >> 2 != block) words = random_words(seed, Stream::dropout, block = index >> 2);
      return pick(words.word, index & 3) < threshold ? 0 : x * scale;
    }
  };

  // Linear, since every rank that holds an element drops it alike.
  static constexpr InferResult rule(const Layout& x) { return rules::pointwise(x, Role::factor, true); }

  Digest digest(const OpCall& /*call*/) const { return digest_of_arguments(p, key.seed()); }

  template <Device D, Floating T>
  void forward(const Context<D>& ctx, Out<T> y, In<T> x) const {
    require_fraction(p, "a dropout probability", ctx->mesh, ctx->site);
    const auto scale = static_cast<Wide<T>>(p < 1 ? 1 / (1 - p) : 0);
    ctx.map_indexed(KeepOrDrop<Wide<T>>{key.seed(), static_cast<Index>(p * 0x1p32), scale}, y, x);
  }

  template <Device D, Floating T>
  void backward(const Context<D>& ctx, Out<T> dx, In<T> dy) const {
    forward(ctx, dx, dy);
  }
};

}  // namespace op

/// Zeroes each element with probability p, and divides the others by 1 - p. Keeps x's type, which may be
/// `Partial<Sum>`. No communication.
template <detail::AnyTensor X>
auto dropout(const X& x, double p, Key key, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::dropout{p, key}, x);
}

template <class... Rest>
  requires detail::WithoutKey<Rest...>
auto dropout(const detail::base::Handle& /*x*/, const Rest&... /*rest*/) {
  return detail::misused<detail::rule::needs_key, detail::AnyRank, Rest...>();
}

}  // namespace typeshard
