// Reductions that are not linear. Over a split dimension, ranks exchange a statistic of each row, and all get the
// result.
#pragma once

#include <concepts>

#include "typeshard/ops/elementary.hpp"
#include "typeshard/ops/norm.hpp"
#include "typeshard/ops/reduce.hpp"
#include "typeshard/ops/softmax.hpp"

namespace typeshard {
namespace detail {

// A row's result, and the two numbers that its gradient needs.
template <std::floating_point V>
struct RowResult {
  V value, first, second;
};

// A `Formula` has `measure(row, x)`, which gives a statistic that can `merge`; `finish(statistic)`, which gives a
// RowResult; and, as a functor of (dy, x, first, second), the gradient.
template <template <class> class Formula>
struct StatisticOp {
  static constexpr const char* name = Formula<float>::name;
  static constexpr OpTraits traits{.partial_gradient = PartialGradient::reduced};

  int dim;
  double argument = 0;

  template <Floating T>
  struct Measure {
    Formula<Wide<T>> formula;
    typename Formula<Wide<T>>::Statistic* out;

    template <class Row>
    TYPESHARD_KERNEL void operator()(const Row& row, const T* x) const {
      const auto statistic = formula.measure(row, x + row.start());
      if (row.thread() == 0) out[row.index] = statistic;
    }
  };

  // The result is [outer, middle, last], and the rows were measured as [outer, last, middle].
  template <Floating T>
  struct Finish {
    Formula<Wide<T>> formula;
    Parts<typename Formula<Wide<T>>::Statistic> parts;
    Index middle, last;

    TYPESHARD_KERNEL void operator()(Index i, T* y, Wide<T>* first, Wide<T>* second) const {
      const auto result =
          formula.finish(parts.merged((i / last / middle * last + i % last) * middle + i / last % middle));
      y[i] = convert<T>(result.value);
      first[i] = result.first;
      second[i] = result.second;
    }
  };

  constexpr InferResult rule(const Layout& x) const {
    if (!is_floating(x.dtype)) return rules::refuse_integer(x.dtype);
    InferResult result = rules::reduction(x, dim, Role::opaque, Reduction::sum, x.dtype);
    result.layout = autograd::whole_layout(result.layout);
    return result;
  }
  Mask independent_dims(const OpCall& call) const { return dims_before(call, dim); }

  template <Device D, Floating T>
  auto forward(const Context<D>& ctx, Out<T> y, In<T> x) const {
    using V = Wide<T>;
    using Statistic = typename Formula<V>::Statistic;
    const int d = dim == all_dims ? x.dims() - 1 : rules::dim_in(x->layout, dim);
    const Array in = swap_with_last(array_of(x), d, ctx->site);
    const Formula<V> formula(ctx, argument, length_of(x->layout));
    const Rows rows(*in, dim == all_dims ? 0 : x.dims() - 1);
    const Array all = gather_statistics<Statistic>(ctx, *in, rows.axes, rows.count, [&](Statistic* own) {
      for_each_row(ctx, Measure<T>{formula, own}, rows.count, rows.length, ctx->template ref<const T>(in));
    });
    const TensorRef<V> first = ctx.template empty_like<V>(y), second = ctx.template empty_like<V>(y);
    const bool is_last = d == x.dims() - 1;
    const Finish<T> finish{formula,
                           {*all, rows.count},
                           is_last ? 1 : product(x->box.extent, d + 1, x.dims() - 1),
                           is_last ? 1 : x.extent(-1)};
    ctx.for_each(finish, y.numel(), y, first, second);
    return ctx.save_for_backward(x, first, second);
  }

  template <Device D, Floating T>
  void backward(const Context<D>& ctx, Out<T> dx, In<T> dy, In<T> x, In<Wide<T>> first, In<Wide<T>> second) const {
    Kernels<D>::map(ctx->queue(), Formula<Wide<T>>(ctx, argument, length_of(x->layout)),
                    span_loops<4>(reduced_span(*x, dim), bit(0) | bit(2) | bit(3)), dx.data(), input_of(dy),
                    input_of(x), input_of(first), input_of(second));
  }

  Index length_of(const Layout& x) const {
    return dim == all_dims ? product(x.extent, 0, x.dims) : x.extent[rules::dim_in(x, dim)];
  }
};

template <class T>
struct LogSumExpOf : Vectorized {
  static constexpr const char* name = "logsumexp";
  using Statistic = Exponentials<T>;

  LogSumExpOf(const auto& /*ctx*/, double /*argument*/, Index /*length*/) {}

  template <class Row, Floating X>
  TYPESHARD_KERNEL Statistic measure(const Row& row, const X* x) const {
    return exponentials_of(row, x);
  }
  TYPESHARD_KERNEL RowResult<T> finish(const Statistic& all) const {
    const T log_sum = all.peak == highest<T> ? 0 : math::log(all.sum);
    return {all.peak + log_sum, all.peak, log_sum};
  }
  template <Numeric V>
  TYPESHARD_KERNEL V operator()(const V& dy, const V& x, const V& peak, const V& log_sum) const {
    return dy * math::exp(x - peak - log_sum);
  }
};

template <class T>
struct VarianceOf : Vectorized {
  static constexpr const char* name = "var";
  using Statistic = Moments<T>;

  T divisor;

  VarianceOf(const auto& /*ctx*/, double correction, Index length)
      : divisor(
            static_cast<T>(static_cast<double>(length) > correction ? static_cast<double>(length) - correction : 0)) {}

  template <class Row, Floating X>
  TYPESHARD_KERNEL Statistic measure(const Row& row, const X* x) const {
    return Statistic::template of<true>(row, x);
  }
  TYPESHARD_KERNEL RowResult<T> finish(const Statistic& all) const {
    return {all.squares / divisor, all.mean, 2 / divisor};
  }
  template <Numeric V>
  TYPESHARD_KERNEL V operator()(const V& dy, const V& x, const V& mean, const V& factor) const {
    return dy * (x - mean) * factor;
  }
};

template <class T>
struct NormOf {
  static constexpr const char* name = "norm";

  // The sum of |x|^p; or for an infinite p, the largest |x| and how many have it.
  struct Statistic {
    T total, peak;

    TYPESHARD_HOST_DEVICE void merge(const Statistic& other) {
      total = (other.peak > peak ? 0 : total) + (other.peak < peak ? 0 : other.total);
      peak = Fold<Reduction::max>{}(peak, other.peak);
    }
  };

  T p;

  NormOf(const auto& ctx, double order, Index /*length*/) : p(static_cast<T>(order)) {
    ctx.require(order > 0, "the order of a norm is over 0, or infinity");
  }

  template <class Row, Floating X>
  TYPESHARD_KERNEL Statistic measure(const Row& row, const X* x) const {
    if (p == 2) {
      return {row.reduce(Add{}, vectorized([](const auto& v) TYPESHARD_KERNEL_LAMBDA { return v * v; }), x), 0};
    }
    const auto size = vectorized([](const auto& v) TYPESHARD_KERNEL_LAMBDA { return magnitude(v); });
    if (p == 1) return {row.reduce(Add{}, size, x), 0};
    const T peak = p == highest<T> && row.length > 0 ? row.reduce(Fold<Reduction::max>{}, size, x) : 0;
    const auto term = [peak, order = p](T v) TYPESHARD_KERNEL_LAMBDA {
      return order == highest<T> ? static_cast<T>(magnitude(v) == peak) : math::pow(magnitude(v), order);
    };
    return {row.reduce(Add{}, term, x), peak};
  }
  TYPESHARD_KERNEL RowResult<T> finish(const Statistic& all) const {
    const T value = p == highest<T> ? all.peak : p == 2 ? math::sqrt(all.total) : math::pow(all.total, 1 / p);
    return {value, value, all.total};
  }
  TYPESHARD_KERNEL T operator()(T dy, T x, T norm, T ties) const {
    if (x == 0 || norm == 0) return 0;
    if (p == 2) return dy * (x / norm);
    const T share = p == highest<T> ? (magnitude(x) == norm ? 1 / ties : 0) : math::pow(magnitude(x) / norm, p - 1);
    return x < 0 ? -dy * share : dy * share;
  }
};

}  // namespace detail

namespace op {

template <int Dim = all_dims>
struct logsumexp : Along<StatisticOp<LogSumExpOf>, Dim> {};
template <int Dim = all_dims>
struct var : Along<StatisticOp<VarianceOf>, Dim> {};
template <int Dim = all_dims>
struct norm : Along<StatisticOp<NormOf>, Dim> {};

}  // namespace op

// Each of these drops dimension `Dim`, or all of them. Axes that split it become Replicate, by one collective of two or
// three numbers a row.

/// `log(sum(exp(x)))`, without overflow.
template <int Dim = detail::all_dims, detail::AnyTensor X>
auto logsumexp(const X& x, detail::SourceLocation where = {}) {
  return detail::call_op<detail::Infer<op::logsumexp<Dim>, X>>(where, op::logsumexp<Dim>::make(), x);
}

/// The argument of `var`, by which its divisor is less than the number of elements.
struct Correction {
  double value = 1;
};

/// The variance, divided by N - 1 unless told otherwise.
template <int Dim = detail::all_dims, detail::AnyTensor X>
auto var(const X& x, Correction correction = {}, detail::SourceLocation where = {}) {
  return detail::call_op<detail::Infer<op::var<Dim>, X>>(where, op::var<Dim>::make(correction.value), x);
}

/// The p-norm, where p is over 0, or infinity.
template <int Dim = detail::all_dims, detail::AnyTensor X>
auto norm(const X& x, double p = 2, detail::SourceLocation where = {}) {
  return detail::call_op<detail::Infer<op::norm<Dim>, X>>(where, op::norm<Dim>::make(p), x);
}

TYPESHARD_MISUSE(logsumexp, dimension_argument, x)
TYPESHARD_MISUSE(var, dimension_argument, x)

}  // namespace typeshard
