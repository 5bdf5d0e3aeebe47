// Every reason to refuse an operation, written once for both the compile error and the exception.
#pragma once

#include "typeshard/sharding/status.hpp"

namespace typeshard::detail {

// Compilers print a failed assertion's template arguments, so the facts travel as those.
template <class Operation, class... Facts>
inline constexpr bool holds = false;

// Instantiating `raise` is the compile error. For an id that is no rule's, it does nothing.
template <int RuleId, class Operation, class... Facts>
struct CompileError {
  static void raise() {}
};

// The answer where an operand has already been refused, so that one mistake gives one error.
inline constexpr Rule already_refused{-1, "typeshard: an operand is the result of a refused operation"};

// A static_assert takes only a literal, so each rule needs an assertion of its own. Its line is its id.
// Each stays on one line, since clang quotes all the lines of a macro's use in the error.
// clang-format off
#define TYPESHARD_RULE(name, text) \
  namespace rule { inline constexpr Rule name{__LINE__, text}; } \
  template <class Operation, class... Facts> \
  struct CompileError<rule::name.id, Operation, Facts...> { \
    static auto raise() { static_assert(holds<Operation, Facts...>, text); } \
  };

// Meshes and lists of placements.

TYPESHARD_RULE(mesh_device, "typeshard: a mesh type starts with its device; write Mesh<Cpu, Axes...>, or Mesh<Cuda, Axes...>")
TYPESHARD_RULE(launch_function, "typeshard: launch calls its function with each rank's mesh; give it that one parameter, as in [](auto mesh) { ... }")
TYPESHARD_RULE(axis_count, "typeshard: a mesh has 1 to 5 axes; merge axes, and take them apart with refactor")
TYPESHARD_RULE(axis_size, "typeshard: an axis has at least 1 rank, and a mesh at most 2^20; correct the size")
TYPESHARD_RULE(axis_twice, "typeshard: an axis is named twice; name each axis once, and give each its own name")
TYPESHARD_RULE(axis_missing, "typeshard: the mesh has no such axis; name one of its own, or add the axis to the mesh")
TYPESHARD_RULE(axis_sizes_needed, "typeshard: an axis has no static size; list every axis's size, as in launch<M>({2, 4}, fn)")
TYPESHARD_RULE(axis_size_count, "typeshard: the list of sizes does not match the mesh; give one size for every axis")
TYPESHARD_RULE(axis_size_differs, "typeshard: a listed size differs from the axis's static size; list that size, or declare the axis without one")
TYPESHARD_RULE(rank_count, "typeshard: the axis sizes do not multiply to the number of ranks; choose sizes whose product does")
TYPESHARD_RULE(static_split, "typeshard: with_split needs an axis whose size is given at launch, since a static size fixes the pieces' extents in their types; declare the axis without a size, as in Axis<\"tp\">")
TYPESHARD_RULE(share_count, "typeshard: the list of shares does not match the axis; give one share for each of its ranks")
TYPESHARD_RULE(share_values, "typeshard: shares are not negative, and add up to at least 1 and less than 2^63; correct them")
TYPESHARD_RULE(split_block, "typeshard: MultipleOf takes a block of at least 1 element; correct it")
TYPESHARD_RULE(placement_count, "typeshard: a tensor has one placement for each mesh axis; list them all in mesh order, or name each as On<Axis, Placement>")
TYPESHARD_RULE(placement_spelling, "typeshard: a list of placements holds only Shard, Replicate and Partial, or only On<Axis, Placement>; write it in one of those ways")
TYPESHARD_RULE(shard_dimension, "typeshard: Shard<Dim> names a dimension that the tensor does not have; count dimensions from 0")
TYPESHARD_RULE(mixed_partials, "typeshard: different kinds of Partial cannot be mixed, as the result would depend on their order; reduce one first with redistribute<Axis, Replicate>")

// Local and global.

TYPESHARD_RULE(local_for_global, "typeshard: one rank's piece was given where the whole tensor belongs; pass a Shape and the whole data, or assemble the pieces with from_local")
TYPESHARD_RULE(global_for_local, "typeshard: a whole tensor was given where one rank's piece belongs; split it with distribute, or pass this rank's piece with a LocalShape")
TYPESHARD_RULE(piece_extent, "typeshard: the local data is not the size of this rank's piece; split whole data with distribute, or size the piece with local_shape<Placements...>(mesh, shape)")
TYPESHARD_RULE(local_with_global, "typeshard: a LocalTensor and a Tensor cannot meet in one operation; convert one with to_local or from_local")
TYPESHARD_RULE(local_features, "typeshard: a rank-local layer takes Local extents, and neither a global size nor local x TP is one; use local_extent<Axis>(mesh, extent)")
TYPESHARD_RULE(gate_up_width, "typeshard: in FC1 -> SwiGLU -> FC2, FC1 has twice as many outputs as FC2 has inputs; declare FC1's outputs as gate_and_up(FC2's inputs)")
TYPESHARD_RULE(group_counts, "typeshard: the row counts are one for each group, none negative, and add up to the rows given; count this rank's own rows")
TYPESHARD_RULE(row_scales, "typeshard: a scaled SwiGLU takes one scale for each row; pass a LocalTensor [rows], or NoScale{} for none")
TYPESHARD_RULE(pair_blocks, "typeshard: the features do not make whole blocks of gate/up pairs; choose a block that divides them, or Halves")
TYPESHARD_RULE(creates_partial, "typeshard: this function makes whole values, never Partial ones; wrap each rank's term with from_local, or choose Shard or Replicate")
TYPESHARD_RULE(tabulate_function, "typeshard: tabulate calls its function with one Index for each dimension, and needs a number or a trivially copyable struct back; change the function to match")
TYPESHARD_RULE(plan_is_dynamic, "typeshard: a plan is a constant only if every extent and axis size is static; call plan<From, To>(mesh, shape)")
TYPESHARD_RULE(product_plan_is_dynamic, "typeshard: a product's plan is a constant only if every extent and axis size is static; call it with the mesh and the two operands' shapes")
TYPESHARD_RULE(memory_budget, "typeshard: the product does not fit its memory budget; give it more bytes")

TYPESHARD_RULE(halo_count, "typeshard: with_halo takes one Halo for each dimension that it names; to give all the same, pass before, after and boundary")
TYPESHARD_RULE(const_halo, "typeshard: a halo exchange writes the padded array; pass a view of memory that is not const")
TYPESHARD_RULE(broadcast_value, "typeshard: broadcast takes a trivially copyable value that is no pointer or view, a std::string, or a std::vector of trivially copyable elements; pack the value into one, or move a tensor with redistribute")
// Operands that do not belong together.

TYPESHARD_RULE(different_meshes, "typeshard: the operands are on different meshes; move one with redistribute<Placements...>(x, mesh)")
TYPESHARD_RULE(different_devices, "typeshard: the operands are on different devices; copy one to the other's device")
TYPESHARD_RULE(different_elements, "typeshard: the operands have different element types; convert one with cast<T>")
TYPESHARD_RULE(lacks_operation, "typeshard: the element type lacks this operation; cast<T> a bool or a small integer to a wider type, or compute on complex numbers and structs in a kernel given to apply_op")
TYPESHARD_RULE(needs_number, "typeshard: files and DLPack hold only numbers; keep each member of the struct in a tensor of its own")
TYPESHARD_RULE(complex_in_file, "typeshard: safetensors has no type for complex<double>; cast it to complex<float>, or save it in a Checkpoint")
TYPESHARD_RULE(needs_floating, "typeshard: this operation is for floating-point elements; convert with cast<float>")
TYPESHARD_RULE(needs_integer, "typeshard: ids, targets and conditions are integers; convert with cast<Index>")
TYPESHARD_RULE(different_extents, "typeshard: the operands' extents differ (where an operation broadcasts, only a missing dimension or an unsplit static 1 does); correct the shapes")
TYPESHARD_RULE(broadcast_extents, "typeshard: broadcasting lines operands up at their last dimension, and there the extents differ; correct the shapes, or put back a dimension that a reduction dropped, as in x - unsqueeze<1>(max<1>(x))")
TYPESHARD_RULE(broadcast_splits, "typeshard: broadcasting lines operands up at their last dimension, so this axis splits different dimensions of the result; put back a dimension that a reduction dropped, as in x - unsqueeze<1>(max<1>(x)), or, if they line up as meant, redistribute one")
TYPESHARD_RULE(not_one_element, "typeshard: item takes a tensor of one element; take a sum or a mean first, or read them all with to_vector")
TYPESHARD_RULE(squeeze_extent, "typeshard: squeeze drops a dimension of extent 1; name such a one, or slice or reduce this one")
TYPESHARD_RULE(dimension_count, "typeshard: an operand has the wrong number of dimensions for this operation; reshape it")
TYPESHARD_RULE(no_such_dimension, "typeshard: the tensor has no such dimension; count from 0, or from -1 for the last")
TYPESHARD_RULE(dimension_twice, "typeshard: a dimension is named twice; name each once")
TYPESHARD_RULE(shape_dimension, "typeshard: the tensor has no such extent; count its dimensions from 0")
TYPESHARD_RULE(assignment_type, "typeshard: a compound assignment keeps its tensor's type, but this result has another shape or other placements; redistribute the right side to match, or name the result, as in auto z = x + y")
TYPESHARD_RULE(too_large, "typeshard: a tensor has at most 6 dimensions and 2^58 elements; make the result smaller")

// Placements that would need communication.

TYPESHARD_RULE(placements_conflict, "typeshard: the operands' placements on this axis would need communication; gather or re-split one with redistribute<Axis, Placement>")
TYPESHARD_RULE(splits_conflict, "typeshard: the operands split one dimension by different axes, or in a different order; redistribute one to match the other")
TYPESHARD_RULE(needs_whole_dimension, "typeshard: this operation needs the dimension whole on every rank; gather it with redistribute<Axis, Replicate>, or split another")
TYPESHARD_RULE(reshape_moves_data, "typeshard: this reshape would move data between ranks; redistribute first, so that each split dimension leads a new one and is cut at the same elements, or use reshape<Placements...> to merge two splits")
TYPESHARD_RULE(reshape_is_dynamic, "typeshard: the placements after this reshape depend on run-time sizes; state them, as in reshape<Placements...>(x, shape)")
TYPESHARD_RULE(reshape_size, "typeshard: a reshape keeps the number of elements; correct the new shape")
TYPESHARD_RULE(layer_shape, "typeshard: a linear layer is built from the Shape<Out, In> of its weight, outputs first, as in its type; correct the shape")
TYPESHARD_RULE(layer_input, "typeshard: a tensor-parallel layer takes an input that is Replicate on its axis, or split there along a leading dimension; redistribute<Axis, Replicate> it first")
TYPESHARD_RULE(layer_nesting, "typeshard: a layer's axis must be the last to split a dimension, or gathering it would move data along other axes too; give it the greatest Depth, as in Shard<Dim, 1>")

// Attention.

TYPESHARD_RULE(attention_dims, "typeshard: attention takes q [batch, tokens, kv_heads, group, head_dim], and k and v without the group; reshape them")
TYPESHARD_RULE(split_tokens, "typeshard: a query needs the keys of other ranks when the tokens are split; call ring_attention, or gather them with redistribute<Axis, Replicate>")
TYPESHARD_RULE(self_attention_input, "typeshard: an attention layer takes x [batch, tokens, hidden], not Partial and with each token's features together; reshape or redistribute it")
TYPESHARD_RULE(cache_placement, "typeshard: the KV cache is not split as the batch and the KV heads are; declare it with the placements of the keys")

// MXFP8.

TYPESHARD_RULE(block_dimension, "typeshard: MXFP8 has one scale for each 32 values, so the last dimension of a quantised tensor is 32; reshape it to [..., blocks, 32]")
TYPESHARD_RULE(block_inputs, "typeshard: the inputs of an MXFP8 product are whole blocks of 32; pad them to a multiple of 32")
TYPESHARD_RULE(block_cut, "typeshard: this split would cut an MXFP8 block of 32 values apart; make the blocks a dimension, as in [..., blocks, 32] or Interleaved<32>, and split that")
TYPESHARD_RULE(block_split, "typeshard: this axis's rule cuts a dimension of MXFP8 blocks elsewhere than the values that they stand for; make the blocks a dimension of both operands, as linear<2> takes them, or split by Shares")
TYPESHARD_RULE(block_elements, "typeshard: a quantised tensor is made from, and decoded to, float, bf16 or f16; convert with cast<float>")
TYPESHARD_RULE(partial_blocks, "typeshard: a quantised tensor cannot be Partial, since its terms would be rounded apart; reduce it with redistribute<Axis, Replicate> before it is quantised")
TYPESHARD_RULE(quantized_from_key, "typeshard: a Quantized layer has no format to draw its weights in; build it without a Key and load them, or assign it quantize(w, type)")

// Partial values.

TYPESHARD_RULE(partial_not_linear, "typeshard: this operation is not linear, so it cannot be applied to the terms of a Partial value; reduce it first with redistribute<Axis, Replicate>")
TYPESHARD_RULE(partial_element, "typeshard: Partial<Sum> needs numbers other than bool, and Partial<Max> and Partial<Min> need real numbers; choose another element type or placement")
TYPESHARD_RULE(partial_product, "typeshard: the product of two Partial values is not the sum of their terms' products; reduce one first with redistribute<Axis, Replicate>")
TYPESHARD_RULE(partial_cast, "typeshard: a narrowing or integer cast would round each term of a Partial value apart; reduce it first with redistribute<Axis, Replicate>")
TYPESHARD_RULE(partial_extremum, "typeshard: Partial<Max> and Partial<Min> admit only shape operations and their own reduction; reduce first with redistribute<Axis, Replicate>")
TYPESHARD_RULE(partial_bias, "typeshard: a bias may be Partial only on axes where the product is; reduce it first with redistribute<Axis, Replicate>, or add it with +")

// Gradients.

TYPESHARD_RULE(loss_is_scalar, "typeshard: backward starts from a scalar; take a sum or a mean, or give the result's gradient, as in backward(y, dy)")
TYPESHARD_RULE(local_parameter, "typeshard: a parameter needs a global shape, for checkpoints and the global norm; keep it as a Tensor, and take to_local of it in the forward pass")
TYPESHARD_RULE(partial_parameter, "typeshard: a parameter cannot be Partial, since no rank could update its term alone; reduce it with redistribute<Axis, Replicate>")
TYPESHARD_RULE(not_a_model, "typeshard: this is neither a tensor nor a layer, range or pointer that holds some; give it a member void parameters(auto& list) const, with both the auto& and the const")

// Pipelines.

TYPESHARD_RULE(stage_members, "typeshard: a pipeline's stages need input(MicroBatch), which returns a Tensor, and shape(MicroBatch) unless its shape is static; add those members")
TYPESHARD_RULE(stage_input, "typeshard: a stage does not take the tensor that the one before it gives; make layer(Index, x, MicroBatch) and loss(x, MicroBatch) take the type that input returns, and return a Tensor")
TYPESHARD_RULE(stage_shape, "typeshard: stages disagree on the shape or the element type of what crosses between them; make input, layer and shape agree")
TYPESHARD_RULE(stage_placement, "typeshard: stages disagree on the placement of what crosses between them; redistribute the layer's result to the placements that input returns")
TYPESHARD_RULE(stage_mesh, "typeshard: a stage's tensors lie on a submesh of the pipeline's mesh that lacks its axis; make them on submesh<OtherAxes...>(mesh)")

// Arguments.

TYPESHARD_RULE(empty_reduction, "typeshard: a dimension of no elements has no largest or smallest one; check the extent first")
TYPESHARD_RULE(equation, "typeshard: an einsum's equation has a letter for each dimension of each operand, or ... for several, and after -> only letters of those, once each; correct it, as in einsum<\"bij,bjk->bik\">(a, b)")
TYPESHARD_RULE(range_outside, "typeshard: the range does not lie within the dimension; correct its start or length")
TYPESHARD_RULE(id_outside, "typeshard: an id is out of range; ids run from 0 to one less than the global extent that they index")
TYPESHARD_RULE(tensor_as_number, "typeshard: a tensor is not a number or a truth value; read its one element with item(x), as in if (item(x) > 0)")
TYPESHARD_RULE(local_scalar, "typeshard: a Local extent differs between ranks, so it cannot be a scalar of the whole tensor; use x.extent<Dim>(), or mean")
TYPESHARD_RULE(data_element, "typeshard: a tensor's elements are numbers, enums or trivially copyable structs, aligned to at most 64 bytes; convert the data first")
TYPESHARD_RULE(real_scalar, "typeshard: a floating-point scalar would be truncated by a tensor of integers; cast<float> the tensor, or pass an integer")
TYPESHARD_RULE(complex_scalar, "typeshard: a complex scalar would lose its imaginary part in a real tensor; cast the tensor to a complex type")
TYPESHARD_RULE(bad_signature, "typeshard: the operation's signature is malformed; write one group of letters for each operand, as in \"...k,nk->...n\", with each result letter taken from an operand; forward may have up to four results, and kernel has one")

// Calls that are spelled as another library would have them.

TYPESHARD_RULE(launch_mesh, "typeshard: launch takes the type of a mesh, not its axes; write launch<Mesh<Cpu, Axes...>>")
TYPESHARD_RULE(element_first, "typeshard: the first template argument here is the element type, which is a number, an enum or a trivially copyable struct; write it before any placements, as in zeros<float, Shard<0>>")
TYPESHARD_RULE(placement_argument, "typeshard: placements are template arguments, and each is a whole type; write redistribute<Axis, Replicate>(x), with Shard<Dim> or Partial<> likewise")
TYPESHARD_RULE(needs_shape, "typeshard: the second argument is the whole tensor's Shape, which is never inferred; write Shape<4, 8>{}, or Shape<dyn, 8>{rows}")
TYPESHARD_RULE(needs_view, "typeshard: memory is passed as a View, which says its shape; write View{data.data(), shape} or distribute<Placements...>(mesh, shape, data), or move a tensor with redistribute")
TYPESHARD_RULE(optimizer_mesh, "typeshard: an optimizer takes the whole mesh first, since parameters may lie on parts of it; write AdamW optimizer(mesh, model, options)")
TYPESHARD_RULE(needs_key, "typeshard: random numbers come from a Key, as there is no global generator; pass Key{seed}, or key.fold(n)")
TYPESHARD_RULE(dimension_argument, "typeshard: dimensions are template arguments, since the result's type depends on them; write softmax<-1>(x), sum<0>(x) or transpose<0, 1>(x)")
TYPESHARD_RULE(extremum_of_two, "typeshard: max and min reduce one tensor, as in max(x) or max<0>(x); choose between two with where(x > y, x, y)")

// Users' operations.

TYPESHARD_RULE(no_signature, "typeshard: an operation of your own is a struct with a placement rule; give it a member such as static constexpr Signature signature{\"...k,nk->...n\"}")
TYPESHARD_RULE(custom_kernel, "typeshard: the operation's kernel cannot be called as kernel(result, operands...); make it const or static, with a Piece for the result and then one for each operand, by value or const reference; or write forward(context, results..., operands...)")
TYPESHARD_RULE(custom_backward, "typeshard: the operation's backward cannot be called as backward(gradients..., result_gradient, operands...) on a copy of it; make it const or static, with those Pieces by value or const reference")
TYPESHARD_RULE(custom_saved, "typeshard: the operation's backward cannot be called as backward(context, gradients..., result_gradients..., saved...) on a copy of it; make it const or static, with a TensorRef for each operand, each result and each value that forward saves")

#undef TYPESHARD_RULE
// clang-format on

}  // namespace typeshard::detail
