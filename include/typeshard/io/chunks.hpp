// Moves the elements of sharded tensors between devices and files, in chunks that take little host memory.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <functional>
#include <vector>

#include "typeshard/io/shard_index.hpp"

namespace typeshard::detail {

inline constexpr Index staging_bytes = Index{2} << 20;

template <Floating From, Floating To>
void convert_floats(const std::byte* from, std::byte* to, Index count) {
  for (std::size_t i = 0; i < to_size(count); ++i) {
    From value;
    std::memcpy(static_cast<void*>(&value), from + i * sizeof value, sizeof value);
    const To result = convert<To>(value);
    std::memcpy(to + i * sizeof result, &result, sizeof result);
  }
}

// Indexed by the DType of the result.
template <Floating From>
inline constexpr std::array converters_from = {&convert_floats<From, float>, &convert_floats<From, double>,
                                               &convert_floats<From, bf16>, &convert_floats<From, f16>};

// `source` and `target` are the same type, or both floating.
inline void convert_elements(DType source, const std::byte* from, DType target, std::byte* to, Index count) {
  if (source == target) {
    std::memcpy(to, from, to_size(count * size_of(source)));
    return;
  }
  static constexpr std::array converters = {converters_from<float>, converters_from<double>, converters_from<bf16>,
                                            converters_from<f16>};
  converters[static_cast<std::size_t>(source)][static_cast<std::size_t>(target)](from, to, count);
}

// A dense array in a file or on a device. `get` and `put` transfer `count` elements, from index `first` on.
struct Source {
  DType dtype;
  Index count;
  std::function<void(Index first, Index count, std::byte* out)> get;
};

struct Target {
  DType dtype;
  std::function<void(Index first, Index count, const std::byte* in)> put;
};

// Whether reading through the gaps between a copy's runs is cheaper than skipping them.
inline bool has_small_gaps(const Copy& copy, Index size) {
  constexpr Index small_gap = 16384;
  const bool is_dense = has_dense_rows(copy);
  const int outer = copy.dims - (is_dense ? 2 : 1);
  return outer >= 0 && (copy.stride[outer][0] - (is_dense ? copy.count[outer + 1] : 1)) * size <= small_gap;
}

// Copies elements [begin, end) of `copy`, whose runs must ascend on both sides. Adjacent runs share one get or put.
inline void stream_elements(const Copy& copy, Index begin, Index end, const Source& source, const Target& target) {
  if (begin >= end) return;
  const Index in_size = size_of(source.dtype);
  const Index out_size = size_of(target.dtype);
  const bool reads_ahead = has_small_gaps(copy, in_size);
  const Index capacity = min(staging_bytes / max(in_size, out_size), source.count);
  std::vector<std::byte> in(to_size(capacity * in_size));
  std::vector<std::byte> out(to_size(capacity * out_size));
  Index in_first = 0;
  Index in_count = 0;
  Index out_first = 0;
  Index out_count = 0;
  const auto flush = [&] {
    if (out_count > 0) target.put(out_first, out_count, out.data());
    out_count = 0;
  };
  for_each_run(copy, begin, end, [&](Index from, Index to, Index left) {
    for (Index count = 0; left > 0; from += count, to += count, left -= count) {
      if (from >= in_first + in_count) {
        in_first = from;
        in_count = min(capacity, reads_ahead ? source.count - from : left);
        source.get(in_first, in_count, in.data());
      }
      if (to != out_first + out_count || out_count == capacity) flush();
      if (out_count == 0) out_first = to;
      count = min(left, min(in_first + in_count - from, capacity - out_count));
      convert_elements(source.dtype, &in[to_size((from - in_first) * in_size)], target.dtype,
                       &out[to_size(out_count * out_size)], count);
      out_count += count;
    }
  });
  flush();
}

// `order` lists x's dimensions in their new order; if it is empty, x is returned.
TYPESHARD_COLD inline Array permuted(const Array& x, const std::vector<int>& order, const CallSite& site) {
  if (std::ranges::is_sorted(order)) return x;
  Layout layout = x->layout;
  for (int d = 0; d < layout.dims; ++d) {
    layout.extent[d] = x->layout.extent[order[to_size(d)]];
    for (int a = 0; a < layout.axes; ++a) {
      const Placement& p = x->layout.placement[a];
      if (p.is_shard() && p.dim == order[to_size(d)]) layout.placement[a].dim = d;
    }
  }
  Array y = allocate(x->mesh, layout, site);
  const Strides from = row_major_strides(x->box);
  const Strides to = row_major_strides(y->box);
  Copy loops;
  for (int d = 0; d < layout.dims; ++d) loops.nest(y->box.extent[d], {from.at[order[to_size(d)]], to.at[d]});
  if (y->box.count > 0) copy(*x, *y, loops);
  return y;
}

// Range number `part` of `count` elements divided into `parts`. Ranges have a minimum size, so the last may be empty.
inline Range share_of(Index count, Index parts, Index part) {
  const Index each = max(ceil_div(count, parts), Index{1} << 14);
  const Index begin = min(part * each, count);
  return {begin, min(each, count - begin)};
}

// `loops` copies from `source` into the stored box of a tensor; the callee handles only the elements in `range`.
using VisitChunk = std::function<void(const Copy& loops, Range range, const Source& source)>;

// A Source whose elements from index `base` on are x's local data.
inline Source source_at(const TensorImpl& x, Index base) {
  return {x.layout.dtype, base + x.box.count, [&x, base](Index first, Index count, std::byte* out) {
            x.rank().queue().download(x.data + (first - base) * x.element_size(), out, count * x.element_size());
          }};
}

// The innermost split dimension, if writing pieces split along it would take many small writes; otherwise 0.
inline int dimension_of_short_runs(const Layout& layout) {
  constexpr Index long_run_bytes = 65536;
  constexpr Index few_runs = 64;
  int d = layout.dims - 1;
  while (d > 0 && group_size(layout, axes_splitting(layout, bit(d))) == 1) --d;
  if (d <= 0) return 0;
  const Box largest = largest_box(layout);
  const Index run_bytes = product(largest.extent, d, layout.dims) * size_of(layout.dtype);
  return run_bytes > 0 && run_bytes < long_run_bytes && product(largest.extent, 0, d) > few_runs ? d : 0;
}

// The ranks that split dimension `d` trade their parts of many rows for fewer whole rows, by one all-to-all a slab.
TYPESHARD_COLD inline void for_each_slab(const TensorImpl& x, int d, const VisitChunk& visit, const CallSite& site) {
  const Mask axes = axes_splitting(x.layout, bit(d));
  const Box largest = largest_box(x.layout);
  const Index most_rows = product(largest.extent, 0, d);
  const Index own_rows = product(x.box.extent, 0, d);
  const Index own_length = product(x.box.extent, d, x.box.dims);
  const Index length = product(x.layout.extent, d, x.layout.dims);
  // As many as there would be if all had the largest part of a row.
  const Index members = ceil_div(length, product(largest.extent, d, largest.dims));

  // Every group must use the same layouts, so groups with fewer rows send padding rows that are ignored.
  Extents shape{1 + x.layout.dims - d};
  shape.at[0] = min(most_rows, members * max(staging_bytes / (length * x.element_size()), 1));
  std::copy(x.layout.extent + d, x.layout.extent + x.layout.dims, shape.at + 1);
  Layout parts = with_shape(x.mesh.grid().layout, x.layout.dtype, shape);
  Layout whole = parts;
  for (int a = 0; a < parts.axes; ++a) {
    if (!has(axes, a)) continue;
    parts.placement[a] = shard(1, x.layout.placement[a].order);
    whole.placement[a] = shard(0, x.layout.placement[a].order);
  }

  Box rows = x.box;
  rows.offset[d] = 0;
  rows.extent[d] = x.layout.extent[d];
  rows.count = own_rows * length;
  const Copy loops = copy_between(rows, whole_box(x.layout));
  const Range replica = replica_of(x);
  const Array slab = allocate(x.mesh, parts, site);
  for (Index top = 0; top < most_rows; top += shape.at[0]) {
    const Index count = min(own_rows - top, shape.at[0]);
    if (count > 0) copy(x, *slab, dense_copy(count * own_length, top * own_length));
    const Array got = move_to(*slab, {x.mesh, whole}, site);
    const Index held = max(min(got->box.extent[0], count - got->box.offset[0]), 0) * length;
    const Index base = (top + got->box.offset[0]) * length;
    const Range share = share_of(held, replica.extent, replica.offset);
    visit(loops, {base + share.offset, share.extent}, source_at(*got, base));
  }
}

// Collective over x's mesh. Each element of `window` is visited on exactly one rank.
TYPESHARD_COLD inline void for_each_chunk(const TensorImpl& x, const Box& window, const VisitChunk& visit,
                                          const CallSite& site) {
  const int d = dimension_of_short_runs(x.layout);
  if (d > 0 && window.count == whole_box(x.layout).count) return for_each_slab(x, d, visit, site);
  const Copy loops = copy_between(x.box, window);
  const Range replica = replica_of(x);
  visit(loops, share_of(loops.size(), replica.extent, replica.offset), source_at(x, 0));
}

}  // namespace typeshard::detail
