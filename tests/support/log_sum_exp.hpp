// The operation that docs/architecture.md shows. It uses public names only.
#pragma once

#include <cmath>
#include <typeshard/typeshard.hpp>

namespace support {

using typeshard::Dropped;
using typeshard::Linearity;
using typeshard::Max;
using typeshard::Signature;
using typeshard::Sum;

struct LogSumExp {
  static constexpr const char* name = "logsumexp";
  // The last dimension may be split, and the result is then replicated.
  static constexpr Signature signature{"...k->...", Linearity::none, Dropped::reduced};

  struct Value {
    TYPESHARD_KERNEL auto operator()(auto x) const { return x; }
  };
  struct Exp {
    TYPESHARD_KERNEL auto operator()(auto x, auto max) const { return std::exp(x - max); }
  };
  struct Log {
    TYPESHARD_KERNEL auto operator()(auto sum, auto max) const { return std::log(sum) + max; }
  };
  struct Gradient {
    TYPESHARD_KERNEL auto operator()(auto dy, auto x, auto max, auto sum) const { return dy * std::exp(x - max) / sum; }
  };

  static auto forward(const auto& ctx, auto y, auto x) {
    const auto max = ctx.reduce_rows(Max{}, Value{}, x);  // [..., 1], all-reduced if k is split
    const auto sum = ctx.reduce_rows(Sum{}, Exp{}, x, max);
    ctx.map(Log{}, ctx.unsqueeze(y), sum, max);
    return ctx.save_for_backward(x, max, sum);
  }

  static void backward(const auto& ctx, auto dx, auto dy, auto x, auto max, auto sum) {
    ctx.map(Gradient{}, dx, ctx.unsqueeze(dy), x, max, sum);
  }
};

}  // namespace support
