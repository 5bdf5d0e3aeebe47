// The template argument that says how a layer of experts keeps its weights and multiplies by them.
#pragma once

#include "typeshard/ops/reshape.hpp"
#include "typeshard/tensor/redistribute.hpp"

namespace typeshard {

/// Operands are multiplied as they are. The other precisions are in <typeshard/mxfp8_experts.hpp>.
struct FullPrecision {};

namespace detail {

template <class Precision>
struct PrecisionOf;

template <class Precision>
concept AnyPrecision = requires { sizeof(PrecisionOf<Precision>); };

template <>
struct PrecisionOf<FullPrecision> {
  // What a layer calls in place of `Op`.
  template <class Op>
  using Operation = Op;

  // What it keeps in place of one weight, and of an expert's two.
  template <AnyTensor W>
  using Weight = W;
  template <class Weights>
  using Pair = Weights;

  template <AnyTensor W>
  static W keep(const W& weight, SourceLocation /*where*/) {
    return weight;
  }

  // What is kept of a weight, as an operand in the weight's own layout.
  template <AnyTensor W>
  static const W& operand(const W& kept, SourceLocation /*where*/) {
    return kept;  // NOLINT(bugprone-return-const-ref-from-parameter)
  }

  // This rank's piece of what is kept, as that of a weight [groups, out, in].
  template <AnyTensor W>
  static auto stacked(const W& kept, const LocalShape<dyn, dyn, dyn>& shape, SourceLocation where) {
    return reshape(to_local(kept, where), shape, where);
  }
};

template <AnyPrecision Precision, class Op>
using OperationIn = typename PrecisionOf<Precision>::template Operation<Op>;

}  // namespace detail
}  // namespace typeshard
