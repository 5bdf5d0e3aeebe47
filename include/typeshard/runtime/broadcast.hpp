// Lines up this rank's pieces of a kernel's operands.
#pragma once

#include <utility>

#include "typeshard/core/kernel.hpp"
#include "typeshard/layout/strides.hpp"
#include "typeshard/runtime/tensor_ref.hpp"

namespace typeshard::detail {

template <class T>
Input<std::remove_const_t<T>> input_of(const TensorRef<T>& x) {
  return {x.data()};
}

// An operand of a map that is a tensor, or the scalar if the tensor is absent.
template <Element T>
struct TensorOrValue {
  In<T> tensor;
  Wide<T> value;
};

template <Element T>
Input<T> input_of(const TensorOrValue<T>& x) {
  return {x.tensor.data(), x.value};
}

template <class T>
const Box* box_if_any(const TensorRef<T>& x) {
  return x ? &x->box : nullptr;
}
template <Element T>
const Box* box_if_any(const TensorOrValue<T>& x) {
  return box_if_any(x.tensor);
}
template <Element T>
const Box* box_if_any(const Input<T>& /*scalar*/) {
  return nullptr;
}

// Walks dimensions [0, dims) of `result`. Each operand's dimensions [0, ends[k]) line up with the last of those, and
// its stride is 0 along the ones that it broadcasts. Null operands are scalars.
template <int N>
[[gnu::noinline]] Loops<N> broadcast_loops(const Box& result, int dims, const Box* const* operands, const int* ends) {
  Strides own[to_size(N)];
  for (int k = 0; k < N; ++k) own[k] = operands[k] != nullptr ? row_major_strides(*operands[k]) : Strides{};
  Loops<N> loops;
  for (int d = 0; d < dims; ++d) {
    Index strides[to_size(N)] = {};
    for (int k = 0; k < N; ++k) {
      const int dim = d - dims + ends[k];
      if (dim >= 0 && operands[k]->extent[dim] != 1) strides[k] = own[k].at[dim];
    }
    loops.nest(result.extent[d], strides);
  }
  return loops;
}

[[gnu::noinline]] inline void require_broadcast(const Box& x, const Box& result, const CallSite& site) {
  for (int d = 1; d <= x.dims; ++d) {
    const Index extent = x.extent[x.dims - d];
    const Index expected = d <= result.dims ? result.extent[result.dims - d] : 1;
    if (extent == 1 || extent == expected) continue;
    fail(site, {"an input does not broadcast to the output: in dimension ", -d, ", this rank's pieces have extents ",
                extent, " and ", expected});
  }
}

// The loops of a map, whose operands line up at their last dimension.
template <int N>
[[gnu::noinline]] Loops<N> map_loops(const Box& result, const Box* const* operands, const CallSite& site) {
  int ends[to_size(N)] = {};
  bool is_dense = true;
  for (int k = 0; k < N; ++k) {
    if (operands[k] == nullptr) continue;
    ends[k] = operands[k]->dims;
    require_broadcast(*operands[k], result, site);
    is_dense = is_dense && operands[k]->count == result.count;
  }
  if (is_dense) return DenseLoop{result.count};
  return broadcast_loops<N>(result, result.dims, operands, ends);
}

// The distances between the rows of an operand that broadcasts to x, and between the elements of one row.
[[gnu::noinline]] inline std::pair<Index, Index> row_strides(const Box& operand, const Box& x, const CallSite& site) {
  require_broadcast(operand, x, site);
  const Index length = operand.dims > 0 ? operand.extent[operand.dims - 1] : 1;
  const Index rows = product(operand.extent, 0, operand.dims - 1);
  if (rows != 1 && rows != product(x.extent, 0, x.dims - 1)) {
    fail(site, {"an input of reduce_rows has one row, or as many as the first"});
  }
  return {rows == 1 ? 0 : length, length == 1 ? 0 : 1};
}

// Room for this rank's term of a reduction of x along a dimension, which stays, with extent 1.
[[gnu::noinline]] inline Array reduction_terms(const TensorImpl& x, int dim, DType type, Reduction op,
                                               const CallSite& site) {
  Layout layout = partial_on(as_type(x.layout, type), axes_splitting(x.layout, bit(dim)), op);
  Box box = x.box;
  layout.extent[dim] = box.extent[dim] = 1;
  box.offset[dim] = 0;
  box.count = product(box.extent, 0, box.dims);
  return allocate(x.mesh, layout, box, site);
}

inline Span span_of(const Box& box, int begin, int end) {
  return {product(box.extent, 0, begin), product(box.extent, begin, end), product(box.extent, end, box.dims)};
}

// Walks a span. The operands in `reduced` lack its middle dimension.
template <int N>
Loops<N> span_loops(const Span& span, Mask reduced) {
  Index outer[to_size(N)];
  Index middle[to_size(N)];
  Index inner[to_size(N)];
  for (int k = 0; k < N; ++k) {
    outer[k] = has(reduced, k) ? span.inner : span.length * span.inner;
    middle[k] = has(reduced, k) ? 0 : span.inner;
    inner[k] = 1;
  }
  Loops<N> loops;
  loops.nest(span.outer, outer);
  loops.nest(span.length, middle);
  loops.nest(span.inner, inner);
  return loops;
}

}  // namespace typeshard::detail
