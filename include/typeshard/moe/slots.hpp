// Sorts a rank's tokens by where they go, and moves rows along such an order and back.
#pragma once

#include <concepts>
#include <utility>

#include "typeshard/moe/cpu.hpp"
#include "typeshard/moe/fused_mlp.hpp"
#include "typeshard/moe/routing_kernels.hpp"

namespace typeshard::detail {

inline Array slot_list(Rank& rank, Index count, const CallSite& site) {
  return local_matrix(rank, DType::i32, 1, count, site);
}

// The result of a SlotSort, as one array [3, rows, width] so that the tape can keep it.
struct SlotOrder {
  Array array;

  Index source_rows() const { return array->box.extent[1]; }
  Index width() const { return array->box.extent[2]; }
  Slot* places() const { return array->as<Slot>(); }
  Slot* slots() const { return places() + source_rows() * width(); }
  Slot* rows() const { return slots() + source_rows() * width(); }
};

// Sorts `rows` * `width` slots by the keys that `step` writes to its `out`, and writes `bins` counts.
template <Device D, class KeyStep>
SlotOrder sort_slots(Rank& rank, Index rows, Index width, KeyStep step, Index bins, Slot* counts,
                     const CallSite& site) {
  if (width > max_slots / max(rows, 1)) {
    fail_on(rank.index(), site, "typeshard: a rank routes fewer than 2^31 choices at once; pass fewer tokens",
            join({rows, " tokens of ", width, " choices"}));
  }
  const Array keys = slot_list(rank, rows * width, site);
  step.out = keys->as<Slot>();
  Kernels<D>::for_each(rank.queue(), step, rows * width);
  const Layout layout{DType::i32, 3, 0, {3, rows, width}};
  SlotOrder order{allocate(rank.alone(), layout, site)};
  const SlotSort sort{rows * width, width, bins, step.out, counts, order.places(), order.slots(), order.rows()};
  const Workspace workspace(rank, SlotSorter<D>::workspace_bytes(sort), site);
  SlotSorter<D>::run(rank.queue(), sort, workspace.data());
  return order;
}

// `source` is read as rows of `length`.
template <Device D, Floating T>
Array sum_rows(const TensorImpl& source, Index length, const Slot* places, Index rows, Index terms,
               const CallSite& site) {
  Array out = local_matrix(source.rank(), dtype_of<T>, rows, length, site);
  run_kernel<D>(source.rank().queue(), RowSum<T>{rows, length, terms, places, source.as<const T>(), out->as<T>()});
  return out;
}

// The row of each of the order's first `count` places.
template <Device D, Floating T>
Array spread(const SlotOrder& order, Index count, const TensorImpl& rows, const CallSite& site) {
  return sum_rows<D, T>(rows, rows.box.extent[rows.box.dims - 1], order.rows(), count, 1, site);
}

// The other way: for each row, the sum of what lies in its places.
template <Device D, Floating T>
Array collect(const SlotOrder& order, const TensorImpl& placed, const CallSite& site) {
  return sum_rows<D, T>(placed, placed.box.extent[1], order.places(), order.source_rows(), order.width(), site);
}

// A matrix of routing::Choice<G>, with a row for each token. `weights` may be null.
template <Device D, std::floating_point G>
Array pack_choices(const TensorImpl& ids, const TensorImpl* weights, Index experts, const CallSite& site) {
  const Box& box = ids.box;
  const Index tokens = product(box.extent, 0, box.dims - 1);
  Array choices = local_matrix(ids.rank(), dtype_of<G>, tokens, 2 * box.extent[box.dims - 1], site);
  Kernels<D>::for_each(
      ids.rank().queue(),
      routing::PackChoices<G>{ids.as<const Index>(), weights != nullptr ? weights->as<const G>() : nullptr, experts,
                              choices->as<routing::Choice<G>>()},
      box.count);
  return choices;
}

// By expert, of those `listed`. Writes a count for each, and one of the choices of experts that do not exist.
template <Device D, std::floating_point G>
SlotOrder sort_by_expert(const TensorImpl& choices, Range listed, Slot* counts, const CallSite& site) {
  const routing::ExpertKeys<G> keys{choices.as<const routing::Choice<G>>(), listed.offset, listed.extent, nullptr};
  return sort_slots<D>(choices.rank(), choices.box.extent[0], choices.box.extent[1] / 2, keys, listed.extent + 1,
                       counts, site);
}

}  // namespace typeshard::detail
