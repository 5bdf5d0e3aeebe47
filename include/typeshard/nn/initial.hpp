// The types of layers' parameters, and the values that they start with.
#pragma once

#include <cstdint>
#include <type_traits>

#include "typeshard/ops/normal.hpp"

namespace typeshard {

/// Whether a new layer gets a bias, of zeros.
enum class WithBias : std::uint8_t { no, yes };

namespace detail {

// A layer's parameter. If the mesh lacks the axis, the layer says so once, and its parameters keep quiet.
template <Element T, AnyShape S, AnyMesh M, AnyAxis A, BarePlacement P>
using Parameter = std::conditional_t<allowed<op::axes<A>, M>, TensorOn<T, S, M, On<A, P>>, RefusedTensor<T, M>>;

// A layer of such sizes can be built without being told them.
template <class S>
concept StaticShape = product(declared_extents<S>.at, 0, S::dims) != dyn;

template <AnyTensor W>
TensorSpec spec_of(const MeshHandle& mesh, const Extents& shape) {
  return {device_mesh_of(mesh), dtype_of<typename W::element_type>, shape, packed<Traits<W>>};
}

template <AnyTensor W>
W zeros_of(const MeshHandle& mesh, const Extents& shape, SourceLocation where) {
  return W(make_zeros(spec_of<W>(mesh, shape), {"a layer", where}));
}

// The outputs plus the inputs, which are the last two of a layer's sizes.
constexpr Index fans_of(const Extents& sizes) { return sizes.at[sizes.dims - 2] + sizes.at[sizes.dims - 1]; }

// The spread comes from the global sizes, so it is the same on any mesh.
template <AnyTensor W>
W xavier_normal(const MeshHandle& mesh, const Extents& shape, Index fans, Key key, SourceLocation where) {
  const double stddev = __builtin_sqrt(2 / static_cast<double>(max(fans, 1)));
  return W(make_normal<typename W::device_type, typename W::element_type>(spec_of<W>(mesh, shape), key, stddev,
                                                                          {"a layer", where}));
}

template <AnyTensor W>
W xavier_normal(const MeshHandle& mesh, const ShapeValue& shape, Key key, SourceLocation where) {
  return xavier_normal<W>(mesh, extents_of(shape), fans_of(extents_of(shape)), key, where);
}

// One zero for each output of a weight, or an empty handle.
template <AnyTensor B, AnyMesh M, AnyShape S>
B initial_bias(const M& mesh, const S& weight, WithBias wanted, SourceLocation where) {
  if (wanted == WithBias::no) return B();
  Extents outputs = extents_of(weight);
  outputs.at[--outputs.dims] = 0;
  return zeros_of<B>(mesh, outputs, where);
}

}  // namespace detail
}  // namespace typeshard
