// What the grouped layers multiply by in MXFP8, and the form in which their tokens travel.
#pragma once

#include <concepts>

#include "typeshard/moe/grouped_products.hpp"
#include "typeshard/quant/compute.hpp"

namespace typeshard::detail::mx {

// Takes the place of compute::PlainProducts. The weights' elements are W, or, if they are stored, blocks.
template <Device D, Quantizable X, Stored W, BlockScaling Rule>
struct BlockProducts {
  using device_type = D;
  using element_type = X;
  using Weights = compute::GroupWeights;

  static void forward(const Weights& w, Index group, Range outputs, Index rows, const X* x, X* y,
                      const CallSite& site) {
    Layer<D, X>{w.piece.rank(), rows, outputs.extent, w.in, Rule, site}.forward(x, row(w, group, outputs.offset), y);
  }

  static void input_gradient(const Weights& w, Index group, Index rows, const X* dy, X* dx, const CallSite& site) {
    Layer<D, X>{w.piece.rank(), rows, w.out, w.in, Rule, site}.input_gradient(dy, row(w, group, 0), dx);
  }

  // Blocks start at a group's first row, and its last one is padded, so no scale is shared between groups.
  static void weight_gradient(const Weights& w, Index rows, const X* dy, const X* x, X* dw, const CallSite& site) {
    Layer<D, X>{w.piece.rank(), rows, w.out, w.in, Rule, site}.weight_gradient(dy, x, dw);
  }

  // Rounding is not linear, so the terms of a Partial gradient are summed first.
  static Array gradient(BackwardContext& pass) { return pass.whole_gradient(); }

  // A row on the wire is its blocks, padded to the smallest element that an exchange takes.
  static Array to_wire(const Array& tokens, const CallSite& site) {
    Rank& rank = tokens->rank();
    const Box& box = tokens->box;
    const Quantization<X> p{
        product(box.extent, 0, box.dims - 1), box.extent[box.dims - 1], tokens->as<const X>(), false, Rule, nullptr};
    const Index bytes = p.blocks() * block_bytes;
    Array wire = compute::local_matrix(rank, DType::bf16, p.rows, ceil_div(bytes, 2), site);
    if (bytes % 2 != 0) fill_identity(*wire, Reduction::sum);
    const Rounded<D> rounded(rank, p, site);
    rank.queue().copy(byte_rows(p.rows, bytes, bytes, bytes + bytes % 2), 1,
                      reinterpret_cast<const std::byte*>(rounded.blocks()), wire->data);
    return wire;
  }

  // FC1 rounds these again, which changes no value.
  static Array from_wire(const Array& wire, Index length, const CallSite& site) {
    Rank& rank = wire->rank();
    const Index rows = wire->box.extent[0];
    const Index bytes = length / block_values * block_bytes;
    const Workspace blocks(rank, ceil_div(rows * bytes, 4) * 4, site);
    rank.queue().copy(byte_rows(rows, bytes, bytes + bytes % 2, bytes), 1, wire->data, blocks.data());
    Array tokens = compute::local_matrix(rank, dtype_of<X>, rows, length, site);
    BlockKernels<D>::dequantize(
        rank.queue(), Dequantization<X>{1, rows * length / block_values, reinterpret_cast<const Block*>(blocks.data()),
                                        0, tokens->as<X>()});
    return tokens;
  }

 private:
  static const W* row(const Weights& w, Index group, Index output) {
    return w.piece.as<const W>() + (group * w.out + output) * (std::same_as<W, Block> ? w.in / block_values : w.in);
  }

  static Copy byte_rows(Index rows, Index bytes, Index from_stride, Index to_stride) {
    if (rows == 0 || bytes == 0) return dense_copy(0);
    Copy loops;
    loops.nest(rows, {from_stride, to_stride});
    loops.nest(bytes, {1, 1});
    return loops;
  }
};

}  // namespace typeshard::detail::mx
