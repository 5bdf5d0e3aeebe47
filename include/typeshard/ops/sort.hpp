// A stable sort along a dimension that is not split. No communication.
#pragma once

#include <cstdint>
#include <tuple>
#include <utility>

#include "typeshard/ops/top_k.hpp"

namespace typeshard {

/// The direction of `sort`.
enum class SortOrder : std::uint8_t { ascending, descending };

namespace detail {

// One pass of a merge sort, which joins sorted runs of `run` keys. Each item writes one tile of a row, so that long
// rows keep a GPU busy too. The first pass has runs of 0, and sorts each tile of x by insertion.
template <Element T>
struct MergePass {
  using Keyed = Candidate<Wide<T>>;
  static constexpr Index tile = 16;

  Span span;
  bool is_descending;
  Index run = 0;
  const Keyed* from = nullptr;
  Keyed* to = nullptr;

  // NaN counts as the largest value.
  TYPESHARD_KERNEL bool is_before(const Keyed& a, const Keyed& b) const {
    const Wide<T> low = is_descending ? b.value : a.value, high = is_descending ? a.value : b.value;
    return low < high || (high != high && low == low);  // NOLINT(misc-redundant-expression)
  }

  TYPESHARD_KERNEL void operator()(Index item, const T* x) const {
    const Index tiles = ceil_div(span.length, tile), row = item / tiles, first = item % tiles * tile;
    const Index count = min(tile, span.length - first);
    Keyed* out = to + row * span.length + first;
    if (run == 0) return insert(out, x + row / span.inner * span.length * span.inner + row % span.inner, first, count);
    const Index start = first / (2 * run) * (2 * run), done = first - start;
    const Index left = min(run, span.length - start), right = min(run, span.length - start - left);
    const Keyed *a = from + row * span.length + start, *b = a + left;
    // How many of the `done` keys before this tile come from the left run.
    Index i = max(done - right, 0);
    for (Index end = min(done, left); i < end;) {
      const Index middle = (i + end) / 2;
      if (is_before(b[done - middle - 1], a[middle])) {
        end = middle;
      } else {
        i = middle + 1;
      }
    }
    for (Index n = 0, j = done - i; n < count; ++n) {
      out[n] = i == left || (j < right && is_before(b[j], a[i])) ? b[j++] : a[i++];
    }
  }

  TYPESHARD_KERNEL void insert(Keyed* out, const T* line, Index first, Index count) const {
    for (Index n = 0; n < count; ++n) {
      const Keyed key{static_cast<Wide<T>>(line[(first + n) * span.inner]), first + n};
      Index at = n;
      for (; at > 0 && is_before(key, out[at - 1]); --at) out[at] = out[at - 1];
      out[at] = key;
    }
  }
};

template <Element T>
struct WriteSorted {
  Span span;
  const Candidate<Wide<T>>* sorted;

  TYPESHARD_KERNEL void operator()(Index i, T* values, Index* indices) const {
    const Index line = i / span.inner / span.length * span.inner + i % span.inner;
    const Candidate<Wide<T>> key = sorted[line * span.length + i / span.inner % span.length];
    values[i] = convert<T>(key.value);
    indices[i] = key.index;
  }
};

struct Sort {
  static constexpr const char* name = "sort";
  static constexpr OpTraits traits{.takes_any_split = true};
  using result_type = std::tuple<void, Index>;

  int dim;
  SortOrder order = SortOrder::ascending;

  constexpr InferResult rule(const Layout& x) const {
    if (!rules::has_dim(x, dim)) return rules::refuse_dim(x, dim);
    const Mask axes = axes_splitting(x, bit(rules::dim_in(x, dim)));
    return axes != 0 ? refuse_placement(rule::needs_whole_dimension, x, first_of(axes))
                     : rules::pointwise(x, Role::opaque, false);
  }

  template <Device D, Element T>
  auto forward(const Context<D>& ctx, Out<T> values, Out<Index> indices, In<T> x) const {
    using Keyed = Candidate<Wide<T>>;
    const Span span = reduced_span(*x, dim);
    const Array keys = allocate_bytes(ctx->mesh, 2 * x.numel() * Index{sizeof(Keyed)}, ctx->site);
    MergePass<T> pass{span, order == SortOrder::descending};
    for (Index half = 0; pass.run < span.length; half = 1 - half, pass.run = max(2 * pass.run, pass.tile)) {
      pass.from = std::exchange(pass.to, keys->as<Keyed>() + half * x.numel());
      ctx.for_each(pass, span.outer * span.inner * ceil_div(span.length, pass.tile), x);
    }
    ctx.for_each(WriteSorted<T>{span, pass.to}, x.numel(), values, indices);
    return ctx.save_for_backward(indices);
  }

  template <Device D, Floating T>
  void backward(const Context<D>& ctx, Out<T> dx, In<T> dy, In<Index> /*none*/, In<Index> indices) const {
    const Span span = reduced_span(*dx, dim);
    ctx.for_each(ScatterTopK{span, 0, span.length}, dy.numel(), dx, dy, indices);
  }
};

}  // namespace detail

namespace op {

template <int Dim>
struct sort : Along<Sort, Dim> {};

}  // namespace op

/// The sorted values along an unsplit dimension, and where each came from. Equal values keep their order, and NaN
/// counts as the largest.
template <int Dim, detail::AnyTensor X>
auto sort(const X& x, SortOrder order = SortOrder::ascending, detail::SourceLocation where = {}) {
  auto [values, indices] = detail::call_op<detail::Infer<op::sort<Dim>, X>>(where, op::sort<Dim>::make(order), x);
  return TopK<decltype(values), decltype(indices)>{std::move(values), std::move(indices)};
}

TYPESHARD_MISUSE(sort, dimension_argument, TopK<decltype(x), decltype(x)>())

}  // namespace typeshard
