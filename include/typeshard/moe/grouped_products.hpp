// The three products of a layer that has one weight for each group of rows: all that the grouped layers multiply by.
#pragma once

#include <span>

#include "typeshard/compute/products.hpp"

namespace typeshard::detail::compute {

// The rows of each group, which lie one group after another.
using Counts = std::span<const Index>;

// An array's piece, read as [groups, out, in].
struct GroupWeights {
  const TensorImpl& piece;
  Index out, in;
};

// The one place where the elements of weights are read. The layers take such a class as their `Products`, so operands
// that are stored in another way need only another of these.
template <Device D, Element X, Element W>
struct PlainProducts {
  using device_type = D;
  using element_type = X;

  // y [rows, outputs.extent] from x [rows, in], by those rows of the group's weight.
  static void forward(const GroupWeights& w, Index group, Range outputs, Index rows, const X* x, X* y,
                      const CallSite& site) {
    const W* weight = w.piece.as<const W>() + (group * w.out + outputs.offset) * w.in;
    multiply<D, Transpose::nt>(w.piece.rank(), Product<X, W>{rows, outputs.extent, w.in, x, weight, nullptr, y}, site);
  }

  // dx [rows, in] from dy [rows, out].
  static void input_gradient(const GroupWeights& w, Index group, Index rows, const X* dy, X* dx, const CallSite& site) {
    const W* weight = w.piece.as<const W>() + group * w.out * w.in;
    multiply<D, Transpose::nn>(w.piece.rank(), Product<X, W>{rows, w.in, w.out, dy, weight, nullptr, dx}, site);
  }

  // dw [out, in], which is zero if there are no rows.
  static void weight_gradient(const GroupWeights& w, Index rows, const X* dy, const X* x, X* dw, const CallSite& site) {
    multiply<D, Transpose::tn>(w.piece.rank(), Product<X, X>{w.out, w.in, rows, dy, x, nullptr, dw}, site);
  }

  // What the two above are given. They are linear, so it may be Partial.
  static Array gradient(BackwardContext& pass) { return pass.gradient(); }

  // Rows of tokens as they travel to experts, and rows of `length` as those get them.
  static Array to_wire(Array rows, const CallSite& /*site*/) { return rows; }
  static Array from_wire(Array rows, Index /*length*/, const CallSite& /*site*/) { return rows; }
};

// An uninitialised rank-local matrix.
[[gnu::noinline]] inline Array local_matrix(Rank& rank, DType dtype, Index rows, Index length, const CallSite& site) {
  const Layout layout{dtype, 2, 0, {rows, length}};
  if (!is_within_limit(layout.extent, 2)) refuse(rank.index(), site, rule::too_large, {});
  return allocate(rank.alone(), layout, whole_box(layout), site);
}

// Gives a rank-local array as the piece of operand k's gradient, in an operation on `mesh`.
inline void give_local(BackwardContext& pass, int k, const DeviceMesh& mesh, const Array& piece) {
  if (pass.wants(k)) pass.give_piece(k, alias(*piece, mesh, piece->layout, piece->box));
}

// Those products for all groups. Operands are read as matrices, whatever their layouts; results are rank-local.
template <class Products>
class GroupedProducts {
  using X = typename Products::element_type;

 public:
  GroupedProducts(const GroupWeights& w, Counts counts, const CallSite& site) : w_(w), counts_(counts), site_(site) {
    for (const Index count : counts) rows_ += count;
  }

  Index rows() const { return rows_; }

  Array forward(const TensorImpl& x) const {
    Array y = matrix(rows_, w_.out);
    each_group([&](Index group, Index first, Index rows) {
      if (rows == 0) return;
      Products::forward(w_, group, {0, w_.out}, rows, x.as<const X>() + first * w_.in, y->as<X>() + first * w_.out,
                        site_);
    });
    return y;
  }

  Array input_gradient(const TensorImpl& dy) const {
    Array dx = matrix(rows_, w_.in);
    each_group([&](Index group, Index first, Index rows) {
      if (rows == 0) return;
      Products::input_gradient(w_, group, rows, dy.as<const X>() + first * w_.out, dx->as<X>() + first * w_.in, site_);
    });
    return dx;
  }

  Array weight_gradient(const TensorImpl& dy, const TensorImpl& x) const {
    Array dw = matrix(std::ssize(counts_), w_.out * w_.in);
    each_group([&](Index group, Index first, Index rows) {
      Products::weight_gradient(w_, rows, dy.as<const X>() + first * w_.out, x.as<const X>() + first * w_.in,
                                dw->as<X>() + group * w_.out * w_.in, site_);
    });
    return dw;
  }

  template <std::invocable<Index, Index, Index> Visit>
  void each_group(Visit visit) const {
    Index group = 0;
    Index first = 0;
    for (const Index rows : counts_) {
      visit(group++, first, rows);
      first += rows;
    }
  }

  const GroupWeights& weights() const { return w_; }
  Array matrix(Index rows, Index length) const {
    return local_matrix(w_.piece.rank(), dtype_of<X>, rows, length, site_);
  }

 private:
  GroupWeights w_;
  Counts counts_;
  const CallSite& site_;
  Index rows_ = 0;
};

}  // namespace typeshard::detail::compute
