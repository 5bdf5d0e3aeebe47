// The placement rules of MXFP8, all of which come down to this: no shard boundary falls inside a block.
#pragma once

#include "typeshard/ops/linear.hpp"
#include "typeshard/quant/mxfp8/block.hpp"
#include "typeshard/quant/piece.hpp"

namespace typeshard::detail::rules {

using quant::decoded_type;

constexpr Status block_elements(DType type) {
  return mixes(type, decoded_type) ? Status{} : Status{rule::block_elements, {element_fact(type)}};
}

// Of `extent` indices of `inner` values each, which the chain's axes split from `level` on.
constexpr Status cuts_between_blocks(const Layout& x, int dim, int level, Index extent, Index inner) {
  const Chain chain = chain_of(x, dim);
  if (level == chain.length || extent == 0 || x.size[chain.axis[level]] == dyn) return {};
  const int axis = chain.axis[level];
  for (Index i = 0, checked = 0; i < x.size[axis]; ++i) {
    const Range piece = piece_along(x, axis, {0, extent}, i);
    if (piece.offset + piece.extent < extent && piece.extent * inner % mx::block_values != 0) {
      return {rule::block_cut, {{Label::axis, axis}, {Label::dimension, dim}, {Label::local, piece.extent}}};
    }
    if (piece.extent == checked) continue;
    checked = piece.extent;
    if (const Status v = cuts_between_blocks(x, dim, level + 1, piece.extent, inner); !v.ok()) return v;
  }
  return {};
}

// Whether every rank holds whole blocks, where those run through dimensions [first, end) taken as one.
constexpr Status keeps_blocks(const Layout& x, int first, int end) {
  for (int d = first; d < end; ++d) {
    const Index inner = product(x.extent, d + 1, end);
    const Mask axes = axes_splitting(x, bit(d));
    if (axes == 0 || inner == dyn || x.extent[d] == dyn) continue;
    if (const Status v = cuts_between_blocks(x, d, 0, x.extent[d], inner); !v.ok()) return v;
    // The next index of an outer dimension starts another run of this one.
    const Index outer = product(x.extent, first, d);
    if (outer > 1 && x.extent[d] * inner % mx::block_values != 0) {
      return {rule::block_cut, {{Label::axis, first_of(axes)}, {Label::dimension, d}, {Label::extent, x.extent[d]}}};
    }
  }
  return {};
}

// The same for the dimensions from `first` on, which a product contracts.
constexpr Status block_inputs(const Layout& x, int first) {
  const Index inputs = product(x.extent, first, x.dims);
  if (inputs != dyn && inputs % mx::block_values != 0) return {rule::block_inputs, {{Label::given, inputs}}};
  return keeps_blocks(x, first, x.dims);
}

// Of what is about to be quantised.
constexpr Status quantizable(const Layout& x) {
  const Mask partial = partial_axes(x);
  return partial != 0 ? refuse_placement(rule::partial_blocks, x, first_of(partial)) : block_elements(x.dtype);
}

// x [..., blocks, 32].
constexpr InferResult quantize(Layout x) {
  if (const Status v = quantizable(x); !v.ok()) return v;
  if (x.dims < 2) return refuse_dims(x, 2);
  const int last = x.dims - 1;
  if (!may_equal(x.extent[last], mx::block_values))
    return Status{rule::block_dimension, {{Label::given, x.extent[last]}}};
  const Mask cutting = axes_splitting(x, bit(last));
  if (cutting != 0) return refuse_placement(rule::block_cut, x, first_of(cutting));
  x.extent[last] = mx::block_values;
  x.dtype = decoded_type;
  return x;
}

constexpr InferResult dequantize(Layout x, DType to) {
  if (const Status v = block_elements(to); !v.ok()) return v;
  x.dtype = to;
  return x;
}

// x [..., K] as [..., K / 32, 32], with every piece where it is.
constexpr InferResult in_blocks(Layout x) {
  if (x.dims == 0) return refuse_dims(x, 1);
  if (x.dims == max_dims) return Status{rule::too_large};
  if (const Status v = block_inputs(x, x.dims - 1); !v.ok()) return v;
  if (x.extent[x.dims - 1] != dyn) x.extent[x.dims - 1] /= mx::block_values;
  x.extent[x.dims++] = mx::block_values;
  return x;
}

// The way back.
constexpr Layout unblocked(Layout x) {
  x.extent[--x.dims] = 0;
  if (x.extent[x.dims - 1] != dyn) x.extent[x.dims - 1] *= mx::block_values;
  return x;
}

// Whether each rank's values of x [..., K] are its blocks of [..., K / 32, 32]. By the default rule, they are if no
// block is cut.
constexpr Status same_blocks(const Layout& x, const Layout& blocked) {
  const int last = x.dims - 1;
  const Mask axes = x.splits != nullptr && is_static(x) ? axes_splitting(x, bit(last)) : 0;
  for (Index i = 0; axes != 0 && i < group_size(x, axes); ++i) {
    const Coordinate at = group_member(x, axes, {}, i);
    const Index own = range_of(x, last, at).extent;
    if (own != range_of(blocked, last, at).extent * mx::block_values) {
      return {rule::block_split, {{Label::axis, first_of(axes)}, {Label::dimension, last}, {Label::local, own}}};
    }
  }
  return {};
}

// A weight [..., out..., in...] that is quantised along its inputs for the product, and along its outputs for the
// input's gradient.
constexpr Status rowwise_and_columnwise(const Layout& w, int first_output, int first_input) {
  Status v = quantizable(w);
  if (v.ok()) v = block_inputs(w, first_input);
  return v.ok() ? keeps_blocks(w, first_output, first_input) : v;
}

// `linear`, which rounds both operands. A stored weight is quantised already, and only along its inputs.
constexpr InferResult block_linear(const Layout& x, const Layout& w, int in, bool is_stored) {
  for (const Layout* operand : {&x, &w}) {
    if (const Status v = quantizable(*operand); !v.ok()) return v;
  }
  const Aligned aligned = linear(x, w, nullptr, in);
  if (!aligned.outcome.ok()) return aligned.outcome;
  const Layout fitted = fitted_layout(aligned.pattern, aligned.agreed, 1);
  const Status v = is_stored ? quantize(fitted).status : rowwise_and_columnwise(fitted, 0, w.dims - in);
  return v.ok() ? aligned.outcome : v;
}

// For a stored weight [out..., blocks, 32], one input dimension stands for its last two.
constexpr InferResult stored_linear(const Layout& x, const Layout& w, int in) {
  if (in != 1) return block_linear(x, w, in, true);
  const InferResult blocked = in_blocks(x);
  return blocked.ok() ? block_linear(blocked.layout, w, 2, true) : blocked;
}

// An MLP's weights after `lead` dimensions of experts: FC1 [outputs..., hidden] and FC2 [hidden, features...].
constexpr Status block_mlp(const Layout& fc1, const Layout& fc2, int lead) {
  const Status v = rowwise_and_columnwise(fc2, lead, lead + 1);
  return v.ok() ? rowwise_and_columnwise(fc1, lead, fc1.dims - 1) : v;
}

}  // namespace typeshard::detail::rules
