// Looks up rows of a table, which may be split.
#pragma once

#include "typeshard/ops/op.hpp"

namespace typeshard {
namespace detail {

// For each id. This rank holds rows `held` of the table, and any other row gives zeros.
template <class Assert>
struct LookUpRow {
  Range held;
  Assert check;

  template <class Row, Element T, Integer Id>
  TYPESHARD_KERNEL void operator()(const Row& row, T* y, const Id* ids, const T* table) const {
    const auto id = static_cast<Index>(ids[row.index]);
    if (row.thread() == 0 && (id < 0 || id >= check.limit)) check.raise(id);
    const bool is_held = id >= held.offset && id < held.offset + held.extent;
    row.map(Identity{}, y + row.start(), Input<T>{is_held ? table + (id - held.offset) * row.length : nullptr});
  }
};

// Chains the positions of each id in order, so that their gradients add up without atomics. links[i] becomes the next
// position of ids[i], or stays 0; links[count + i] becomes 1 if there is an earlier one.
template <Integer Id>
struct LinkIds {
  Index count;
  Range held;
  const Id* ids;
  Index* links;

  TYPESHARD_KERNEL void operator()(Index i) const {
    Index next = i + 1;
    while (next < count && ids[next] != ids[i]) ++next;
    if (next < count) link(i, next);
  }
  TYPESHARD_KERNEL void link(Index i, Index next) const {
    links[i] = next;
    links[count + next] = 1;
  }
  template <Device D>
  void run(Queue& queue) const {
    Kernels<D>::for_each(queue, *this, count);
  }
};

// With few threads, that search would take too long.
template <Integer Id>
void launch_kernel(Cpu /*device*/, Queue& /*queue*/, const LinkIds<Id>& p) {
  const FixedArray<Index> after_last(to_size(p.held.extent));
  for (Index i = 0; i < p.count; ++i) {
    const Index row = static_cast<Index>(p.ids[i]) - p.held.offset;
    if (row < 0 || row >= p.held.extent) continue;
    if (const Index after = std::exchange(after_last[to_size(row)], i + 1); after > 0) p.link(after - 1, i);
  }
}

// For each id: the first of each chain adds the chain's gradients to the table's. 16-bit ones add up in `sums`.
template <Floating T>
struct AddToTableRow {
  Range held;
  Index count, padding;
  const Index* links;
  T* table;

  template <class Row, Integer Id>
  TYPESHARD_KERNEL void operator()(const Row& row, [[maybe_unused]] Wide<T>* sums, const T* dy, const Id* ids) const {
    const auto id = static_cast<Index>(ids[row.index]);
    if (links[count + row.index] != 0 || id == padding || id < held.offset || id >= held.offset + held.extent) return;
    T* out = table + (id - held.offset) * row.length;
    Wide<T>* sum = nullptr;
    if constexpr (Half<T>) sum = sums + row.start();
    if constexpr (!Half<T>) sum = out;
    Input<Wide<T>> before{Half<T> ? nullptr : sum};
    Index i = row.index;
    for (; links[i] != 0; i = links[i], before.data = sum) row.map(Plus{}, sum, before, dy + i * row.length);
    row.map(Plus{}, out, before, dy + i * row.length);
  }
};

}  // namespace detail

namespace op {

struct embedding {
  static constexpr const char* name = "embedding";
  static constexpr OpTraits traits{.takes_any_split = true};

  // A row that gets no gradient.
  Index padding = -1;

  // A product with one-hot rows.
  static constexpr Aligned rule(const Layout& table, const Layout& ids) {
    if (is_floating(ids.dtype)) return rules::refuse_floating(ids.dtype);
    if (table.dims == 0) return rules::refuse_dims(table, 2);
    Pattern pattern;
    pattern.dtype = table.dtype;
    pattern.add(table, Role::factor, ids.dims);
    pattern.add(ids, Role::opaque, 0);
    pattern.keep(0, ids.dims);
    pattern.keep(ids.dims + 1, ids.dims + table.dims);
    return pattern;
  }
  Digest digest(const OpCall& /*call*/) const { return digest_of_arguments(padding); }

  template <Device D, Element T, Integer Id>
  static auto forward(const Context<D>& ctx, Out<T> y, In<T> table, In<Id> ids) {
    const Index features = product(table->box.extent, 1, table.dims());
    auto check = id_assert(ctx, table.global_extent(0));
    // A dry run goes by the tensors' sizes, and only as much of the table is read as is written.
    for_each_row(ctx, LookUpRow<decltype(check)>{{table.offset(0), table.extent(0)}, check}, ids.numel(), features, y,
                 ids, holds_data<D> ? table : ctx->template ref<const T>(array_of(y)));
    if (Reproducible* mode = ctx->rank().reproducible(); Floating<T> && mode != nullptr) {
      share_memory(*y, *mode->merge(array_of(y), axes_splitting(table->layout, bit(0)), ctx->site), ctx->site);
    }
    return ctx.save_for_backward(ids);
  }

  template <Device D, Floating T, Integer Id>
  void backward(const Context<D>& ctx, Out<T> d_table, Out<Id> /*none*/, In<T> dy, In<Id> ids) const {
    if (Reproducible* mode = ctx->rank().reproducible())
      return mode->embedding_backward(*ctx->grad, array_of(ids), padding);
    // Micro-batches must not add up in 16 bits.
    const Array so_far = Half<T> ? Array() : ctx->grad->accumulator(0, dtype_of<T>);
    if (!so_far) ctx.zero(d_table);
    const Range held{d_table.offset(0), d_table.extent(0)};
    const Array links = allocate_flat(ctx->mesh, DType::i64, 2 * ids.numel(), ctx->site);
    const Array sums = allocate_flat(ctx->mesh, dtype_of<Wide<T>>, Half<T> ? dy.numel() : 0, ctx->site);
    fill_identity(*links, Reduction::sum);
    run_kernel<D>(ctx->queue(), LinkIds<Id>{ids.numel(), held, ids.data(), links->as<Index>()});
    const AddToTableRow<T> add{held, ids.numel(), padding, links->as<Index>(),
                               so_far ? so_far->as<T>() : d_table.data()};
    for_each_row(ctx, add, ids.numel(), product(d_table->box.extent, 1, d_table.dims()),
                 ctx->template ref<Wide<T>>(sums), dy, ids);
  }
};

}  // namespace op

/// Rows of table [rows, features...] at ids [batch...], as [batch..., features...]. A table split by rows gives
/// `Partial<Sum>`; other splits carry over. An id out of range throws. No communication.
template <detail::AnyTensor Table, detail::AnyTensor Ids>
auto embedding(const Table& table, const Ids& ids, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::embedding{}, table, ids);
}

}  // namespace typeshard
