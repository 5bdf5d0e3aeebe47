// The dimensions of a product's tensors, labelled as in an einsum, so that one description serves its gradients too.
#pragma once

#include "typeshard/layout/box.hpp"
#include "typeshard/sharding/alignment.hpp"

namespace typeshard::detail {

// Tensors 0 and 1 are the operands, 2 is the result, and 3 the bias. A gradient is a product of two of the first three.
struct ProductLabels {
  static constexpr int broadcast = -1;
  static constexpr int most = 2 * max_dims;

  ProductLabels() = default;

  TYPESHARD_COLD constexpr explicit ProductLabels(const Pattern& pattern) {
    for (Index& length : extent) length = 1;
    for (int k = 0; k < 2; ++k) {
      const Operand& operand = pattern.operand[k];
      for (int d = 0; d < operand.layout->dims; ++d) {
        if (operand.layout->extent[d] != 1) extent[operand.label[d]] = operand.layout->extent[d];
      }
    }
    for (int d = 0; d < pattern.dims; ++d) append(2, pattern.label[d]);
    for (int k = 0; k < pattern.count; ++k) {
      const Operand& operand = pattern.operand[k];
      for (int d = 0; d < operand.layout->dims; ++d) {
        append(k < 2 ? k : 3, operand.layout->extent[d] == extent[operand.label[d]] ? operand.label[d] : broadcast);
      }
    }
  }

  // -1 if tensor t lacks the label.
  constexpr int dim_of(int t, int label) const {
    for (int d = 0; d < dims[t]; ++d) {
      if (of[t][d] == label) return d;
    }
    return -1;
  }

  constexpr Mask all() const { return in[0] | in[1] | in[2]; }

  // The dimensions of tensor t that play the same part as `dim`: batch, rows, columns, or contracted.
  constexpr Mask dims_like(int t, int dim) const {
    Mask alike = 0;
    for (int d = 0; d < dims[t]; ++d) alike |= holders(of[t][d]) == holders(of[t][dim]) ? bit(d) : 0;
    return alike;
  }

  // `box` of tensor t, cut to the ranges that `part` of tensor u has along the labels that they share.
  constexpr Box matching(int t, Box box, int u, const Box& part) const {
    box.count = 1;
    for (int d = 0; d < box.dims; box.count *= box.extent[d++]) {
      const int other = of[t][d] != broadcast ? dim_of(u, of[t][d]) : -1;
      if (other < 0) continue;
      box.offset[d] = part.offset[other];
      box.extent[d] = part.extent[other];
    }
    return box;
  }

  friend constexpr bool operator==(const ProductLabels&, const ProductLabels&) = default;

  int dims[4] = {};
  int of[4][max_dims] = {};
  // The labels that each tensor has.
  Mask in[4] = {};
  Index extent[most] = {};

 private:
  constexpr void append(int t, int label) {
    of[t][dims[t]++] = label;
    if (label != broadcast) in[t] |= bit(label);
  }

  constexpr Mask holders(int label) const {
    Mask tensors = 0;
    for (int t = 0; t < 3 && label != broadcast; ++t) tensors |= has(in[t], label) ? bit(t) : 0;
    return tensors;
  }
};

}  // namespace typeshard::detail
