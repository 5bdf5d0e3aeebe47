// The two kernels that read and add to a table at positions along one of its dimensions. Each is the other's gradient.
#pragma once

#include "typeshard/ops/op.hpp"

namespace typeshard::detail {

// Walks `values`, of which each element has a position in the table: its own coordinates, but for one dimension.
struct IndexedLoops {
  struct Place {
    Index table = 0, values = 0, index = 0;
    // Along the indexed dimension, in the whole of `values`; and how many elements along the last dimension follow.
    Index position = 0, count = 1;
  };

  int dims = 0, dim = 0;
  Index extent[max_dims] = {};
  Strides table, values, index;
  // The positions that this rank's table has, and how far apart they lie.
  Range held;
  Index step = 0;
  Index first = 0;
  // How much of the last dimension one item takes.
  Index tile = 1;

  // `index` has the dimensions of `values`, and may be shorter in any.
  IndexedLoops(const Queue& queue, const Box& of_table, const Box& of_values, const Box& of_index, int along)
      : dims(of_index.dims),
        dim(along),
        table(row_major_strides(of_table)),
        values(row_major_strides(of_values)),
        index(row_major_strides(of_index)),
        held{of_table.offset[dim], of_table.extent[dim]},
        step(std::exchange(table.at[dim], 0)),
        first(of_values.offset[dim]),
        tile(queue.is_host() ? 1024 : 1) {
    for (int d = 0; d < dims; ++d) extent[d] = of_index.extent[d];
  }

  // One index for each position along `along`.
  static IndexedLoops of_slices(const Queue& queue, const Box& of_table, const Box& of_values, int along) {
    const auto merged = [&](const Box& box) {
      const Span span = span_of(box, along, along + 1);
      return Box{span.inner == 1 ? 2 : 3, box.count, {0, box.offset[along]}, {span.outer, span.length, span.inner}};
    };
    IndexedLoops loops(queue, merged(of_table), merged(of_values), merged(of_values), 1);
    loops.index = {{0, 1}};
    return loops;
  }

  // Unless `splits_dim`, an item has all of the indexed dimension.
  TYPESHARD_KERNEL Index items_along(int d, bool splits_dim) const {
    return d == dim && !splits_dim ? 1 : d == dims - 1 ? ceil_div(extent[d], tile) : extent[d];
  }

  Index items(bool splits_dim) const {
    Index count = 1;
    for (int d = 0; d < dims; ++d) count *= items_along(d, splits_dim);
    return count;
  }

  TYPESHARD_KERNEL Place place(Index item, bool splits_dim) const {
    Place at{0, 0, 0, first};
    for (int d = dims - 1; d >= 0; --d) {
      const Index count = items_along(d, splits_dim), i = item % count * (d == dims - 1 ? tile : 1);
      item /= count;
      if (d == dims - 1 && (d != dim || splits_dim)) at.count = min(tile, extent[d] - i);
      advance(at, d, i);
    }
    return at;
  }

  TYPESHARD_KERNEL void advance(Place& at, int d, Index steps = 1) const {
    at.table += steps * table.at[d];
    at.values += steps * values.at[d];
    at.index += steps * index.at[d];
    at.position += d == dim ? steps : 0;
  }

  // Calls visit(offset in the table, offset in the values, count) for contiguous runs. The first is -1 where the table
  // lacks the position, which `source(offset in the index, position in the values)` gives.
  template <class Source, class Visit>
  TYPESHARD_KERNEL void for_each_run(Place at, const Source& source, const Visit& visit) const {
    const int last = dims - 1;
    const Index run = last != dim && index.at[last] == 0 ? at.count : 1;
    for (Index done = 0; done < at.count; done += run, advance(at, last, run)) {
      const Index row = source(at.index, at.position) - held.offset;
      visit(row >= 0 && row < held.extent ? at.table + row * step : -1, at.values, run);
    }
  }
};

// The source of positions that an index tensor holds.
template <Integer Id, class Assert>
struct Ids {
  const Id* ids;
  Assert check;

  TYPESHARD_KERNEL Index operator()(Index at, Index /*position*/) const {
    const auto id = static_cast<Index>(ids[at]);
    if (id < 0 || id >= check.limit) check.raise(id);
    return id;
  }
};

template <Device D, Integer Id>
auto checked_ids(const Context<D>& ctx, In<Id> index, Index limit) {
  auto check = id_assert(ctx, limit);
  return Ids<Id, decltype(check)>{index.data(), check};
}

template <class Source, Element T>
struct GatherRuns {
  IndexedLoops loops;
  Source source;
  T fill;

  TYPESHARD_KERNEL void operator()(Index item, T* values, const T* table) const {
    loops.for_each_run(loops.place(item, true), source, [&](Index from, Index to, Index count) TYPESHARD_KERNEL_LAMBDA {
      for (Index i = 0; i < count && from >= 0; ++i) values[to + i] = table[from + i];
      for (Index i = 0; i < count && from < 0; ++i) values[to + i] = fill;
    });
  }
};

// One item adds all that can meet in an element, in order, so no atomics are needed.
template <class Source, Element T>
struct ScatterRuns {
  IndexedLoops loops;
  Source source;

  TYPESHARD_KERNEL void operator()(Index item, Wide<T>* table, const T* values) const {
    IndexedLoops::Place at = loops.place(item, false);
    for (Index j = 0; j < loops.extent[loops.dim]; ++j, loops.advance(at, loops.dim)) {
      loops.for_each_run(at, source, [&](Index to, Index from, Index count) TYPESHARD_KERNEL_LAMBDA {
        for (Index i = 0; i < count && to >= 0; ++i) {
          table[to + i] = Add{}(table[to + i], static_cast<Wide<T>>(values[from + i]));
        }
      });
    }
  }
};

// Positions that the table lacks give `fill`.
template <Device D, class Source, Element T>
void gather_runs(const Context<D>& ctx, const IndexedLoops& loops, const Source& source, Out<T> values, In<T> table,
                 T fill = zeroed<T>()) {
  ctx.for_each(GatherRuns<Source, T>{loops, source, fill}, loops.items(true), values, table);
}

// Adds to `table`, which holds sums in the wide type.
template <Device D, class Source, Element T>
void scatter_runs(const Context<D>& ctx, const IndexedLoops& loops, const Source& source, const Array& table,
                  In<T> values) {
  ctx.for_each(ScatterRuns<Source, T>{loops, source}, loops.items(false), ctx->template ref<Wide<T>>(table), values);
}

// For a gradient that is scattered into it.
[[gnu::noinline]] inline Array wide_zeros(const DeviceMesh& mesh, const Layout& layout, const Box& box,
                                          const CallSite& site) {
  Array sums = allocate(mesh, as_type(layout, wide_type(layout.dtype)), box, site);
  fill_identity(*sums, Reduction::sum);
  return sums;
}

}  // namespace typeshard::detail
