// Kernels that need a statistic of each row. Where the rows are split, ranks all-gather their statistics, once.
#pragma once

#include "typeshard/ops/op.hpp"

namespace typeshard::detail {

// Every rank's statistics of its part of each row, as [count, rows].
template <class Statistic>
struct Parts {
  const Statistic* data = nullptr;
  Index count = 0, rows = 0;

  Parts() = default;
  Parts(const TensorImpl& gathered, Index row_count)
      : data(gathered.as<const Statistic>()), count(gathered.layout.extent[0]), rows(row_count) {}

  // Out of line on the host, so that it is compiled once and rounds alike under every instruction set.
#ifndef __CUDA_ARCH__
  [[gnu::noinline]]
#endif
  TYPESHARD_HOST_DEVICE Statistic merged(Index row) const {
    Statistic total = data[row];
    for (Index part = 1; part < count; ++part) total.merge(data[part * rows + row]);
    return total;
  }
};

// This rank's piece as a matrix whose rows run along the dimensions from `first` on.
struct Rows {
  Index count, length;
  // Where our part starts, if rows run along one dimension; and how long a whole row is.
  Index offset, whole_length;
  // Those that split the rows.
  Mask axes;

  Rows(const TensorImpl& x, int first)
      : count(product(x.box.extent, 0, first)),
        length(product(x.box.extent, first, x.box.dims)),
        offset(x.box.offset[first]),
        whole_length(product(x.layout.extent, first, x.layout.dims)),
        axes(axes_splitting(x.layout, dim_range(first, x.layout.dims))) {}
};

// Collective: calls measure(room) for this rank's `count` statistics of x, and all-gathers them over `axes`.
template <class Statistic, Device D, std::invocable<Statistic*> Measure>
Array gather_statistics(const Context<D>& ctx, const TensorImpl& x, Mask axes, Index count, Measure measure) {
  const Array own = allocate_bytes(x.mesh, count * Index{sizeof(Statistic)}, ctx->site);
  measure(own->as<Statistic>());
  ctx->has_communicated = true;
  return gather_bytes(*own, axes, mix_layout(mix_text(0, ctx->site.operation), x.layout), ctx->site);
}

// Writes each row's statistic to `own`, if that is not null. Otherwise applies those of `parts`, or of the row alone.
template <class Kernel>
struct MeasureOrApply {
  using Statistic = typename Kernel::Statistic;

  Kernel kernel;
  Statistic* own;
  Parts<Statistic> parts;

  template <class Row, class... T>
  TYPESHARD_KERNEL void operator()(const Row& row, T*... data) const {
    const Statistic all = parts.count > 0 ? parts.merged(row.index) : kernel.measure(row, data...);
    if (own == nullptr) kernel.apply(row, all, data...);
    if (own != nullptr && row.thread() == 0) own[row.index] = all;
  }
};

// Collective. For each row, `kernel.apply(row, statistic, tensors.data()...)`, where the statistic is the `merge` of
// what `kernel.measure(row, tensors.data()...)` gives on each rank that has part of the row.
template <Device D, class Kernel, class... T>
void for_each_split_row(const Context<D>& ctx, const Kernel& kernel, const TensorImpl& x, const Rows& rows,
                        Out<T>... tensors) {
  using Statistic = typename Kernel::Statistic;
  const auto run = [&](Statistic* own, const Parts<Statistic>& parts) {
    for_each_row(ctx, MeasureOrApply<Kernel>{kernel, own, parts}, rows.count, rows.length, tensors...);
  };
  Array all;
  if (group_size(x.layout, rows.axes) > 1) {
    all = gather_statistics<Statistic>(ctx, x, rows.axes, rows.count, [&](Statistic* own) { run(own, {}); });
  }
  if (rows.length > 0) run(nullptr, all ? Parts<Statistic>(*all, rows.count) : Parts<Statistic>());
}

}  // namespace typeshard::detail
