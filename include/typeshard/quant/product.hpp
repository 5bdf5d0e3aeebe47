// What a rank does with its piece, on any device: decodes it, and multiplies by it or by its transpose.
#pragma once

#include <concepts>

#include "typeshard/autograd/grad_kernels.hpp"
#include "typeshard/quant/cpu.hpp"
#include "typeshard/quant/move.hpp"
#include "typeshard/runtime/context.hpp"

namespace typeshard::detail::quant {

// How many values are decoded at once for a GEMM.
inline constexpr Index tile_values = Index{1} << 23;

template <Device D, Floating T>
void decode(Queue& queue, const DecodeTile<T>& tile, Index rows, T* out) {
  if constexpr (holds_data<D>) {
    Kernels<D>::for_each(queue, tile, rows * tile.groups, out);
  } else {
    Kernels<D>::count_bytes(queue,
                            rows * tile.groups * (4 * tile.panels.encoding.bits + group_values * Index{sizeof(T)}));
  }
}

// The piece's columns that those groups have.
inline Range columns_of(const Piece& w, Range groups) {
  const auto start = [&](Index g) { return g < std::ssize(w.columns) ? w.columns[to_size(g)].column : w.width; };
  return {start(groups.offset), start(groups.offset + groups.extent) - start(groups.offset)};
}

// Some of the piece's rows and groups, as a dense matrix.
template <Device D, Floating T>
void decode(Queue& queue, const Piece& w, Range rows, Range groups, T* out) {
  const Index width = columns_of(w, groups).extent;
  if (width == 0) return;
  w.for_each_section(rows, [&](const Section* section, Index first, Index row, Index count) {
    if (section == nullptr)
      return queue.fill(reinterpret_cast<std::byte*>(out + row * width), count * width, sizeof(T), 0);
    decode<D>(queue, DecodeTile<T>{section->panels, first, groups.offset, groups.extent, width}, count,
              out + row * width);
  });
}

// The values, in x's layout. Collective where the piece is held in another.
template <Device D, Floating T>
Array dequantized(const TensorImpl& x, const CallSite& site) {
  const Piece& w = piece_of(x);
  Array values = allocate(x.mesh, as_type(w.held, dtype_of<T>), w.box, site);
  decode<D>(x.rank().queue(), w, {0, w.height}, {0, std::ssize(w.groups)}, values->as<T>());
  return w.held == x.layout ? values : move_to(*values, {x.mesh, as_type(x.layout, dtype_of<T>)}, site);
}

// For many rows on a GPU: some of b's rows at a time are decoded to X, for its tensor cores.
template <Device D, Floating X>
void multiply_decoded(Rank& rank, const Product<X>& p, const CallSite& site) {
  const Index width = min(p.n, ceil_div(tile_values, p.k * panel_rows) * panel_rows);
  const Workspace values(rank, width * p.k * Index{sizeof(X)}, site);
  const Workspace tile(rank, width == p.stride ? 0 : p.m * width * Index{sizeof(X)}, site);
  X* b = reinterpret_cast<X*>(values.data());
  X* c = width == p.stride ? p.c : reinterpret_cast<X*>(tile.data());
  for (Index j = 0; j < p.n; j += width) {
    const Index n = min(width, p.n - j);
    decode<D>(rank.queue(), DecodeTile<X>{p.b, p.first_row + j, 0, p.b.groups, p.k}, n, b);
    const detail::Product<X, X> part{p.m, n, p.k, p.a, b, p.bias != nullptr ? p.bias + j : nullptr, c};
    gemm<D, Transpose::nt>(rank, part, site);
    if (c != p.c)
      rank.queue().copy(strided_rows(p.m, n, n, p.stride), sizeof(X), tile.data(),
                        reinterpret_cast<std::byte*>(p.c + j));
  }
}

// y [m, rows.extent] = x [m, w.width] times the transpose of those rows of the piece, plus the bias if it is not null.
template <Device D, Floating X>
[[gnu::noinline]] void multiply(Rank& rank, const Piece& w, Range rows, Index m, const X* x, const float* bias, X* y,
                                const CallSite& site, Prepared* prepared = nullptr) {
  if (m == 0) return;
  Prepared own;
  w.for_each_section(rows, [&](const Section* section, Index first, Index column, Index n) {
    const float* own_bias = bias != nullptr ? bias + column : nullptr;
    if (section != nullptr && w.width > 0) {
      return quantized_mm(D{}, rank,
                          Product<X>{m, n, w.width, x, section->panels, first, own_bias, y + column, rows.extent,
                                     prepared != nullptr ? prepared : &own},
                          site);
    }
    const Workspace one_row(rank, n * Index{sizeof(X)}, site);
    Kernels<D>::map(rank.queue(), Identity{}, DenseLoop{n}, reinterpret_cast<X*>(one_row.data()),
                    Input<float>{own_bias});
    rank.queue().copy(strided_rows(m, n, 0, rows.extent), sizeof(X), one_row.data(),
                      reinterpret_cast<std::byte*>(y + column));
  });
}

// dx [m, w.width] = dy [m, rows.extent] times those rows, decoded to W a few columns at a time. `gemm(n, b, c)` is the
// dense product of dy and b [rows.extent, n].
template <Device D, Floating W, Floating X, std::invocable<Index, const W*, X*> Gemm>
void multiply_transposed(Rank& rank, const Piece& w, Range rows, Index m, X* dx, const Gemm& gemm,
                         const CallSite& site) {
  if (m == 0) return;
  const Index groups = std::ssize(w.groups);
  const Index most = min(groups, max(2, tile_values / group_values / max(rows.extent, 1)));
  const Workspace values(rank, rows.extent * most * group_values * Index{sizeof(W)}, site);
  const Workspace tile(rank, most == groups ? 0 : m * most * group_values * Index{sizeof(X)}, site);
  for (Index first = 0; first < groups; first += most) {
    const Range part{first, min(most, groups - first)}, columns = columns_of(w, part);
    decode<D>(rank.queue(), w, rows, part, reinterpret_cast<W*>(values.data()));
    gemm(columns.extent, reinterpret_cast<const W*>(values.data()),
         most == groups ? dx : reinterpret_cast<X*>(tile.data()));
    if (most == groups) return;
    rank.queue().copy(strided_rows(m, columns.extent, columns.extent, w.width), sizeof(X), tile.data(),
                      reinterpret_cast<std::byte*>(dx + columns.offset));
  }
}

}  // namespace typeshard::detail::quant
