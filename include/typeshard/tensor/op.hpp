// A tag for each operation: compile errors name it, and `allowed` takes it.
#pragma once

#include "typeshard/sharding/operations.hpp"

/// The comments give the argument types that `allowed` takes after the tag; the default is the tensor operands.
namespace typeshard::op {

/// Mesh.
struct mesh {};
/// Mesh. Launching it without a list of sizes.
struct launch {};
/// Mesh. Naming each of these axes of it, as `submesh` and `mesh.size` do.
template <class... Axes>
struct axes {};
/// New mesh, mesh. Without, or with, a list of sizes.
template <bool WithSizes = true>
struct refactor {};

/// Mesh, shape. Declaring a tensor type; `zeros` and `local_shape` too.
template <class... P>
struct declare {};
/// Mesh, shape, function.
template <class... P>
struct tabulate {};
/// Mesh, view.
template <class... P>
struct distribute {};
/// Mesh, shape, view or local tensor.
template <class... P>
struct from_local {};
/// Mesh, shape, view.
template <class... P>
struct borrow {};
/// Mesh, shape.
template <class T, class... P>
struct normal {};
/// Mesh, shape, scalar.
template <class T, class... P>
struct full {};
/// Mesh, shape.
template <class T, class... P>
struct ones {};
/// Mesh, shape.
template <class T, class... P>
struct load {};
/// Mesh, shape or view.
struct local_tensor {};
/// Mesh, extent.
template <class Axis>
struct local_extent {};

/// Tensor; or target mesh, tensor.
template <class... P>
struct redistribute {};
struct redistribute_into {};
struct item {};
/// Source, target. As a constant, or for run-time sizes.
template <bool IsConstant = true>
struct plan {};
/// Tensor. `extent<Dim>()` and `offset<Dim>()`.
template <int Dim>
struct extent {};

/// Either operand of these may be a scalar type.
struct add {};
struct subtract {};
struct multiply {};
struct divide {};
struct less {};
struct less_equal {};
struct greater {};
struct greater_equal {};
struct equal {};
struct not_equal {};
/// `x += y` and its like, for `Op` one of the first four.
template <class Op>
struct assign {};

struct negate {};
struct relu {};
struct abs {};
struct silu {};
struct gelu {};
struct gelu_tanh {};
struct exp {};
struct log {};
struct sqrt {};
struct tanh {};
struct sigmoid {};
struct swiglu {};
struct where {};
struct dropout {};
template <class To>
struct cast {};

template <int In = 1>
struct linear {};
struct matmul {};

template <int Dim = detail::all_dims>
struct sum {};
template <int Dim = detail::all_dims>
struct mean {};
template <int Dim = detail::all_dims>
struct max {};
template <int Dim = detail::all_dims>
struct min {};
template <int Dim>
struct argmax {};
/// Tensor, k.
template <int Dim>
struct top_k {};
template <int Dim>
struct softmax {};

template <int Dim, int OtherDim>
struct transpose {};
/// Tensor, shape.
template <class... P>
struct reshape {};
template <int Dim>
struct unsqueeze {};
template <int Dim>
struct squeeze {};
/// Tensor, start, length.
template <int Dim>
struct slice {};
/// Tensor, length of the first part.
template <int Dim>
struct split {};
template <int Dim>
struct concat {};

struct layer_norm {};
struct rms_norm {};
struct embedding {};
struct cross_entropy {};

/// q, k, v, and perhaps a tensor of positions.
struct attention {};
struct ring_attention {};
/// q, k, v, the cache's `keys_type`.
struct cached_attention {};
/// Positions.
struct rope_rotation {};
/// Tensor, the rotation's table.
struct rope {};
/// Logits.
struct sample {};

/// Tensor. Declaring an `Mxfp8Tensor` of its shape and placements too.
struct quantize {};
/// Weight. Keeping it quantised in a layer.
struct quantize_weight {};
/// Quantised tensor.
template <class To>
struct dequantize {};
/// Those of `Op`: a redistribution or a load of a quantised tensor, or a product or a layer in an `Mxfp8` precision.
template <class Op, class Precision = void>
struct quantized {};

/// Tensor. `grad()` and `zero_grad()` too.
struct requires_grad {};
/// Loss; or tensor, gradient.
struct backward {};
/// Tensor. Listing it among a model's parameters.
struct parameter {};
/// What a model's `input` returns, the whole mesh, and what its `layer`, `loss` and `shape` return.
template <class Axis>
struct pipeline {};

/// Input, weight. What column-parallel layers and MLPs ask of their input.
template <class Axis>
struct column_parallel {};
/// Input, and a column-parallel weight of the layer's features.
template <class Axis>
struct self_attention {};
/// Mesh, output features, input features. Building a `GroupedLinear<T, Out, In>`.
template <Index Out = dyn, Index In = dyn>
struct grouped_features {};
/// Rows, weight.
struct grouped_linear {};
/// FC1's weight, FC2's weight.
struct grouped_mlp {};
/// Rows, scale.
template <class Pairs>
struct scaled_swiglu {};
/// Rows, FC1's weight, FC2's weight, scale. Calling a fused `GroupedMlp`.
template <class Pairs>
struct fused_mlp {};
/// Mesh. Declaring a `SharedExpert` or `RoutedExperts` on these axes.
template <class Pairs, Index Ffn, class... Axes>
struct expert_layer {};
/// Input, weight.
struct route {};
/// Tensor, loss.
struct with_loss {};
/// Input, gate_up, down.
struct shared_expert {};
/// Input, experts, weights, gate_up, down.
struct routed_experts {};
/// `apply_op` of a user's operation.
template <class Operation>
struct custom {};

}  // namespace typeshard::op
