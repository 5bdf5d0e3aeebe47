// The largest elements along a dimension, which may be split: ranks then exchange k candidates for each row.
#pragma once

#include <tuple>
#include <utility>

#include "typeshard/ops/reduce.hpp"
#include "typeshard/ops/split_rows.hpp"
#include "typeshard/ops/transpose.hpp"

namespace typeshard {
namespace detail {

// An index of -1 fills the place of an element that a short piece lacks.
template <Element T>
struct Candidate {
  T value;
  Index index;

  // NaN counts as the largest value, and the lower index wins a tie.
  TYPESHARD_HOST_DEVICE bool beats(const Candidate& other) const {
    if (index < 0 || other.index < 0) return index > other.index;
    if (value > other.value || value < other.value) return value > other.value;
    if constexpr (Floating<T>) {
      if (__builtin_isnan(value) != __builtin_isnan(other.value)) return __builtin_isnan(value);
    }
    return index < other.index;
  }
};

// The two kernels, which top_k_cpu.hpp and top_k.cuh have. This one writes the best k of each row of x, best first.
template <Element T>
struct LocalTopK {
  Rows rows;
  Index k;
  Candidate<Wide<T>>* out;
  const T* x;

  Index bytes() const { return rows.count * rows.length * Index{sizeof(T)}; }
};

// Merges `parts` such results, which lie one after another.
template <Element T>
struct MergeTopK {
  Index parts, rows, k;
  const Candidate<Wide<T>>* candidates;
  T* values;
  Index* indices;

  Index bytes() const { return parts * rows * k * Index{sizeof(*candidates)}; }
};

// The layout of the values. The axes that split `dim` end up with the same ones.
constexpr InferResult top_k_layout(const Layout& x, int dim, Index k, bool k_is_known) {
  if (!rules::has_dim(x, dim)) return rules::refuse_dim(x, dim);
  if (const InferResult outcome = rules::pointwise(x, Role::opaque, false); !outcome.ok()) return outcome;
  const int d = rules::dim_in(x, dim);
  if (k_is_known && (k < 0 || (x.extent[d] != dyn && k > x.extent[d]))) {
    return Status{rule::range_outside, {{Label::dimension, d}, {Label::extent, x.extent[d]}, {Label::given, k}}};
  }
  Layout result = replicated_on(x, axes_splitting(x, bit(d)));
  result.extent[d] = k;
  return result;
}

// Collective: the values and the indices, with `dim` and the last dimension exchanged.
template <Device D, Element T>
[[gnu::noinline]] std::pair<Array, Array> select_top_k(const Context<D>& ctx, In<T> input, int dim, Index k) {
  using Statistic = Candidate<Wide<T>>;
  const Array x = swap_with_last(array_of(input), dim, ctx->site);
  const Layout layout = top_k_layout(x->layout, -1, k, true).layout;
  Array values = allocate(ctx->mesh, layout, ctx->site);
  Array indices = allocate(ctx->mesh, as_type(layout, DType::i64), ctx->site);
  const Rows rows(*x, layout.dims - 1);
  const Array all = gather_statistics<Statistic>(ctx, *x, rows.axes, rows.count * k, [&](Statistic* out) {
    if (rows.count * k > 0) run_kernel<D>(ctx->queue(), LocalTopK<T>{rows, k, out, x->as<const T>()});
  });
  const MergeTopK<T> merge{all->layout.extent[0],      rows.count,      k,
                           all->as<const Statistic>(), values->as<T>(), indices->as<Index>()};
  if (rows.count * k > 0) run_kernel<D>(ctx->queue(), merge);
  return {std::move(values), std::move(indices)};
}

// For each element of dy [outer, k, inner]. dx holds `span.length` positions from `offset` on.
struct ScatterTopK {
  Span span;
  Index offset, k;

  template <Floating T>
  TYPESHARD_KERNEL void operator()(Index i, T* dx, const T* dy, const Index* indices) const {
    const Index at = indices[i] - offset;
    if (at >= 0 && at < span.length)
      dx[(i / (k * span.inner) * span.length + at) * span.inner + i % span.inner] = dy[i];
  }
};

}  // namespace detail

namespace op {

/// Tensor, k.
template <int Dim>
struct top_k {
  static constexpr const char* name = "top_k";
  static constexpr OpTraits traits{.takes_any_split = true, .partial_gradient = PartialGradient::reduced};
  using result_type = std::tuple<void, Index>;

  Index k;

  template <AnySize K>
  static constexpr InferResult rule(const Layout& x, std::type_identity<K> /*k*/) {
    const Status status = check_scope<K>(x);
    return status.ok() ? top_k_layout(x, Dim, static_size<K>, static_size<K> != dyn) : status;
  }
  InferResult rule(const Layout& x) const { return top_k_layout(x, Dim, k, true); }
  Digest digest(const OpCall& call) const { return digest_of_arguments(dim_of(call, Dim), k); }

  template <Device D, Element T>
  auto forward(const Context<D>& ctx, Out<T> values, Out<Index> indices, In<T> x) const {
    const int dim = rules::dim_in(x->layout, Dim);
    const std::pair<Array, Array> best = select_top_k(ctx, x, dim, k);
    transpose_into(*values, *best.first, dim, x.dims() - 1, ctx->site);
    transpose_into(*indices, *best.second, dim, x.dims() - 1, ctx->site);
    return ctx.save_for_backward(indices);
  }

  template <Device D, Floating T>
  void backward(const Context<D>& ctx, Out<T> dx, In<T> dy, In<Index> /*none*/, In<Index> indices) const {
    const int dim = rules::dim_in(dx->layout, Dim);
    ctx.zero(dx);
    ctx.for_each(ScatterTopK{span_of(dx->box, dim, dim + 1), dx.offset(dim), k}, dy.numel(), dx, dy, indices);
  }
};

template <int Dim>
struct argmax {
  static constexpr const char* name = "argmax";
  static constexpr OpTraits traits{.takes_any_split = true};

  static constexpr InferResult rule(const Layout& x) {
    if (const InferResult whole = rules::pointwise(x, Role::opaque, false); !whole.ok()) return whole;
    InferResult best = max<Dim>::rule(x);
    best.layout = as_type(replicated_on(best.layout, partial_axes(best.layout)), DType::i64);
    return best;
  }
  static Digest digest(const OpCall& call) { return digest_of_arguments(dim_of(call, Dim)); }

  template <Device D, Element T, Integer I>
  static void forward(const Context<D>& ctx, Out<I> y, In<T> x) {
    const int dim = rules::dim_in(x->layout, Dim);
    share_memory(*y, *swap_with_last(select_top_k(ctx, x, dim, 1).second, dim, ctx->site), ctx->site);
  }
};

template <int Dim>
struct argmin : argmax<Dim> {
  static constexpr const char* name = "argmin";
  static constexpr OpTraits traits{.takes_any_split = true};

  // Reverses the order. Negating would wrap the lowest integer.
  struct Reverse {
    template <Element V>
    TYPESHARD_KERNEL V operator()(V x) const {
      if constexpr (Floating<V>) return -x;
      if constexpr (!Floating<V>) return ~x;
    }
  };

  template <Device D, Element T, Integer I>
  static void forward(const Context<D>& ctx, Out<I> y, In<T> x) {
    const TensorRef<T> reversed = ctx.empty_like(x);
    ctx.map(Reverse{}, reversed, x);
    argmax<Dim>::forward(ctx, y, ctx->template ref<const T>(array_of(reversed)));
  }
};

}  // namespace op

/// The 64-bit global index of the largest element along `Dim`: NaN wins, and then the lowest index. Axes that split
/// `Dim` become Replicate, by one collective of one candidate a row.
template <int Dim, detail::AnyTensor X>
auto argmax(const X& x, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::argmax<Dim>{}, x);
}

/// The same for the smallest.
template <int Dim, detail::AnyTensor X>
auto argmin(const X& x, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::argmin<Dim>{}, x);
}

/// What `top_k` and `sort` give. The two have one shape and the same placements.
template <detail::AnyTensor Values, detail::AnyTensor Indices>
struct TopK {
  Values values;
  Indices indices;
};

/// The k largest elements along `Dim` and their indices, best first, by the rules of `argmax`. The result's extent
/// is static if k is a static `Global`.
template <int Dim, detail::AnyTensor X, detail::AnySize K>
auto top_k(const X& x, K k, detail::SourceLocation where = {}) {
  auto [values, indices] =
      detail::call_op<detail::Infer<op::top_k<Dim>, X, K>>(where, op::top_k<Dim>{static_cast<Index>(k)}, x);
  return TopK<decltype(values), decltype(indices)>{std::move(values), std::move(indices)};
}

TYPESHARD_MISUSE(argmax, dimension_argument, x)
TYPESHARD_MISUSE(argmin, dimension_argument, x)
TYPESHARD_MISUSE(top_k, dimension_argument, TopK<decltype(x), decltype(x)>())

}  // namespace typeshard
