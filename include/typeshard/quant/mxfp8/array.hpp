// The array of an Mxfp8Tensor, which is a `quant::Piece` with one section of whole groups, and its views.
#pragma once

#include <concepts>
#include <cstdint>
#include <utility>

#include "typeshard/quant/mxfp8/rules.hpp"
#include "typeshard/quant/product.hpp"
#include "typeshard/tensor/mesh.hpp"

namespace typeshard::detail::mx {

constexpr Index blocks_in(const Box& box) { return product(box.extent, 0, box.dims) / block_values; }

// How many dimensions make a row, until a product says otherwise.
constexpr int usual_inputs(const Layout& x) {
  return x.dims > 2 && x.extent[x.dims - 2] * block_values <= quant::max_row_length ? 2 : 1;
}

// For each group of `to`, in the order of its memory: copies the block of that number, from `blocks` or else `from`.
struct FillPanels {
  static constexpr int group_bytes = block_bytes * quant::panel_rows, scales = block_values * quant::panel_rows;

  quant::Panels to, from;
  const Block* blocks;
  Index count;

  TYPESHARD_KERNEL void operator()(Index i, quant::GroupPlace* places) const {
    constexpr Index lanes = quant::panel_rows;
    const Index lane = i % lanes, g = i / lanes % to.groups, b = (i / lanes / to.groups * lanes + lane) * to.groups + g;
    if (b < to.groups)
      places[g] = {{static_cast<int>(g) * block_values, 0, block_values}, static_cast<int>(g) * group_bytes, 0};
    std::uint32_t words[block_values / 4] = {};
    std::uint8_t scale = 0;
    if (b < count && blocks != nullptr) {
      __builtin_memcpy(words, blocks[b].values, sizeof words);
      scale = blocks[b].scale;
    } else if (b < count) {
      const quant::RowReader read{from.panel_of(b / from.groups) + b % from.groups * group_bytes,
                                  b / from.groups % lanes};
      for (int w = 0; w < block_values / 4; ++w) words[w] = read(w);
      scale = read.field<std::uint8_t>(read.words + scales, 0);
    }
    std::byte* group = to.data + i / lanes * group_bytes;
    for (int w = 0; w < block_values / 4; ++w) reinterpret_cast<std::uint32_t*>(group)[w * lanes + lane] = words[w];
    group[scales + lane] = std::byte{scale};
  }
};

// An array in rows of `inputs` dimensions, with `fill(piece)` as this rank's part of its section.
template <std::invocable<const quant::Piece&> Fill>
Array make_blocks(const DeviceMesh& mesh, const Layout& layout, int inputs, const Fill& fill, const CallSite& site) {
  Ref<quant::Piece> piece(new quant::Piece(layout, mesh, inputs));
  piece->keeps_layout = true;
  quant::Section& section = piece->sections.emplace_back(piece->box.count > 0 ? fill(*piece) : quant::Section{});
  section.global = {0, product(layout.extent, 0, layout.dims - inputs)};
  section.local = {0, piece->height};
  section.format = &quant::mxfp8;
  return quant::array_with(quant::storage_of(mesh.rank(), std::move(piece), site), mesh, layout);
}

// Without leaving the device.
template <Device D>
[[gnu::noinline]] quant::Section filled(Rank& rank, const quant::Piece& piece, const Block* blocks,
                                        const quant::Panels& from, const CallSite& site) {
  const Index groups = std::ssize(piece.groups),
              count = ceil_div(piece.height, quant::panel_rows) * quant::panel_rows * groups;
  quant::Section section{};
  section.memory = make_storage(rank, count * block_bytes + groups * Index{sizeof(quant::GroupPlace)}, site);
  std::byte* data = section.memory->block.data;
  auto* places = reinterpret_cast<quant::GroupPlace*>(data + count * block_bytes);
  section.panels = {quant::mxfp8.encoding, groups, groups * FillPanels::group_bytes, places, data};
  if constexpr (holds_data<D>) {
    Kernels<D>::for_each(rank.queue(), FillPanels{section.panels, from, blocks, piece.height * groups}, count, places);
  } else {
    Kernels<D>::count_bytes(rank.queue(), 2 * count * block_bytes);
  }
  return section;
}

// The same blocks on this rank, in the same order. It shares x's memory, unless its rows have another length.
template <Device D>
[[gnu::noinline]] Array reshaped(const Array& x, const DeviceMesh& mesh, const Layout& layout, int inputs,
                                 const CallSite& site) {
  const quant::Piece& old = quant::piece_of(*x);
  if (inputs == old.inputs && &mesh == &x->mesh && layout == x->layout) return x;
  const auto fill = [&](const quant::Piece& piece) {
    return piece.width == old.width ? old.sections[0]
                                    : filled<D>(mesh.rank(), piece, nullptr, old.sections[0].panels, site);
  };
  return with_value_of(make_blocks(mesh, layout, inputs, fill, site), x, nullptr, site);
}

template <Device D>
Array in_rows(const Array& x, int inputs, const CallSite& site) {
  return reshaped<D>(x, x->mesh, x->layout, inputs, site);
}

// x [..., K] as [..., K / 32, 32]. Where an axis cuts K into multiples of a block, the result lies on a view of x's
// mesh whose rule counts blocks.
[[gnu::noinline]] inline Array blocked(const Array& x, const CallSite& site) {
  const DeviceMesh* mesh = &usable(x, site).mesh;
  InferResult result = rules::in_blocks(x->layout);
  require(result.status, *mesh, site);
  for (int a = 0; a < x->layout.axes; ++a) {
    const Ref<SplitRule> split = shared_split(x->layout, a);
    if (!split || !has(axes_splitting(x->layout, bit(x->layout.dims - 1)), a)) continue;
    const Ref<SplitRule> in_blocks = split->in_units_of(block_values);
    if (in_blocks->digest == split->digest) continue;
    in_blocks->in_elements = split;
    in_blocks->digest = mix(in_blocks->digest, split->digest);
    append(in_blocks->text, {" in MXFP8 blocks"});
    mesh = &view_with(*mesh, a, in_blocks);
  }
  result.layout.splits = mesh->grid().layout.splits;
  require(rules::same_blocks(x->layout, result.layout), *mesh, site);
  return with_value_of(alias(*x, *mesh, result.layout, own_box(*mesh, result.layout)), x, nullptr, site);
}

// The way back, for blocks that have been quantised. The two must be split at the same values.
template <Device D>
[[gnu::noinline]] Array unblocked(const Array& x, int inputs, const CallSite& site) {
  const DeviceMesh* mesh = &usable(x, site).mesh;
  for (int a = 0; a < x->layout.axes; ++a) {
    const SplitRule* split = split_of(x->layout, a);
    if (split != nullptr && split->in_elements) mesh = &view_with(*mesh, a, split->in_elements);
  }
  Layout layout = rules::unblocked(x->layout);
  layout.splits = mesh->grid().layout.splits;
  require(rules::block_inputs(layout, layout.dims - 1), *mesh, site);
  require(rules::same_blocks(layout, x->layout), *mesh, site);
  return reshaped<D>(x, *mesh, layout, inputs, site);
}

}  // namespace typeshard::detail::mx
