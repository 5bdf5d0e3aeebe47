// What a layer's element type says of its weights: they are tensors of it, unless quant/ says otherwise.
#pragma once

#include "typeshard/tensor/tensor.hpp"

namespace typeshard::detail {

template <class T>
struct WeightTraits {};
template <Element T>
struct WeightTraits<T> {
  // Of the biases.
  using element = T;
  // What takes the place of the tensor type W.
  template <AnyTensor W>
  using type = W;
};

template <class T>
concept LayerElement = requires { typename WeightTraits<T>::element; };
template <class T>
concept FloatingLayerElement = LayerElement<T> && Floating<typename WeightTraits<T>::element>;

template <LayerElement T>
using BiasElement = typename WeightTraits<T>::element;

// W is a tensor of BiasElement<T>.
template <LayerElement T, AnyTensor W>
using WeightLike = typename WeightTraits<T>::template type<W>;

template <class W>
concept AnyWeight = AnyTensor<W> || Traits<W>::is_packed;

}  // namespace typeshard::detail
