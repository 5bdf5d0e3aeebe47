// The precisions in which grouped layers and experts compute in MXFP8.
#pragma once

#include <type_traits>
#include <utility>

#include "typeshard/quant/experts.hpp"
#include "typeshard/quant/mxfp8/gemm.hpp"
#include "typeshard/quant/mxfp8/ops.hpp"

namespace typeshard {

/// The precision of a layer that computes as `Mxfp8<Rule>` does, and keeps its weights only as `Mxfp8Tensor`s, with
/// their last dimension in blocks. They are frozen; the input still gets a gradient.
template <BlockScaling Rule = BlockScaling::round_up>
struct Mxfp8Weights {};

namespace op {

/// Weight. Keeping it quantised in a layer.
struct quantize_weight {
  static constexpr InferResult rule(const Layout& w) { return as_quantized(rules::in_blocks(w)); }
};

}  // namespace op

namespace detail {

template <AnyTensor W, class Inferred = Infer<op::quantize_weight, W>, bool = Inferred::ok>
struct StoredWeight {
  using type = BuildQuantized<typename Traits<W>::mesh, Inferred>;

  static type from(const W& weight, BlockScaling rule, SourceLocation where) {
    const Unrecorded unrecorded(described(array_of(weight), {"a layer", where}).rank());
    const ArrayOf<typename W::element_type> blocks{mx::blocked(array_of(weight), {"a layer", where})};
    return call_op<Inferred>(where, op::quantize{rule}, blocks);
  }
};

template <AnyTensor W, class Inferred>
struct StoredWeight<W, Inferred, false> {
  using Checked = decltype(Reason<Inferred>::raise());
  using type = RefusedQuantized<typename Traits<W>::mesh>;

  static type from(const W& /*weight*/, BlockScaling /*rule*/, SourceLocation /*where*/) { return {}; }
};

// Takes the place of `Weights`, an ExpertWeights.
template <class Weights, BlockScaling Rule>
struct QuantizedExpertWeights {
  using pairs_type = typename Weights::pairs_type;
  using mesh_type = typename Weights::mesh_type;
  /// Before they are quantised.
  using gate_up_type = typename Weights::gate_up_type;
  using down_type = typename Weights::down_type;

  typename StoredWeight<gate_up_type>::type gate_up;
  typename StoredWeight<down_type>::type down;

  QuantizedExpertWeights() = default;
  QuantizedExpertWeights(decltype(gate_up) first, decltype(down) second)
      : gate_up(std::move(first)), down(std::move(second)) {
    // Once, and not in each call.
    if (!down.has_value()) return;
    down = decltype(down)(
        mx::in_rows<typename mesh_type::device_type>(array_of(down), down_inputs<pairs_type> + 1, {"a layer", {}}));
  }

  /// From the same layer in another precision.
  explicit QuantizedExpertWeights(const Weights& layer, SourceLocation where = {})
      : QuantizedExpertWeights{StoredWeight<gate_up_type>::from(layer.gate_up, Rule, where),
                               StoredWeight<down_type>::from(layer.down, Rule, where)} {}

  // There is nothing to train.
  void parameters(auto& /*list*/) const {}
};

template <BlockScaling Rule>
struct PrecisionOf<Mxfp8<Rule>> : PrecisionOf<FullPrecision> {
  template <class Op>
  using Operation = op::quantized<Op, Mxfp8<Rule>>;
};

template <BlockScaling Rule>
struct PrecisionOf<Mxfp8Weights<Rule>> : PrecisionOf<Mxfp8<Rule>> {
  template <AnyTensor W>
  using Weight = typename StoredWeight<W>::type;
  template <class Weights>
  using Pair = QuantizedExpertWeights<Weights, Rule>;

  template <AnyTensor W>
  static Weight<W> store(const W& weight, SourceLocation where) {
    return StoredWeight<W>::from(weight, Rule, where);
  }

  template <AnyMxfp8 Q>
  static ArrayOf<mx::Block> operand(const Q& stored, SourceLocation where, int inputs = 1) {
    return {mx::unblocked<typename Q::device_type>(array_of(stored), inputs, {"a layer", where})};
  }

  template <AnyMxfp8 Q>
  static auto stacked(const Q& stored, const LocalShape<dyn, dyn, dyn>& shape, SourceLocation where) {
    const Layout layout = rules::in_blocks(with_shape(Layout{}, rules::decoded_type, extents_of(shape))).layout;
    return LocalMxfp8Tensor<LocalShape<dyn, dyn, dyn, mx::block_values>, typename Q::device_type>(
        mx::reshaped<typename Q::device_type>(array_of(stored), array_of(stored)->rank().alone(), layout, 2,
                                              {"a layer", where}));
  }
};

// Stands for a layer's argument when the rule of its plain operation is asked: a quantised weight is unblocked.
template <class A>
struct Unblocked {
  using type = A;
};
template <AnyMxfp8 Q>
struct Unblocked<Q> {
  using mesh = typename Q::mesh_type;
  static constexpr InferResult outcome =
      Traits<Q>::is_refused ? InferResult(Layout{}) : InferResult(rules::unblocked(Traits<Q>::declared));
  using type =
      std::conditional_t<Traits<Q>::is_refused, RefusedTensor<bf16, mesh>, typename Build<bf16, mesh, Unblocked>::type>;
};

template <BlockScaling Rule>
struct DispatchFormat<mx::Gemm<Rule>> {
  // A packed row is its blocks, padded to the smallest element that an all-to-all takes.
  template <Device D, mx::Quantizable X>
  static Array pack(const Array& tokens, const CallSite& site) {
    Rank& rank = tokens->rank();
    const Box& box = tokens->box;
    const mx::Quantization<X> p{
        product(box.extent, 0, box.dims - 1), box.extent[box.dims - 1], tokens->as<const X>(), false, Rule, nullptr};
    const Index bytes = p.blocks() * mx::block_bytes;
    Array payload = local_matrix(rank, DType::bf16, p.rows, ceil_div(bytes, 2), site);
    if (bytes % 2 != 0) fill_identity(*payload, Reduction::sum);
    const mx::QuantizedMatrix<D> quantized(rank, p, site);
    rank.queue().copy(strided_rows(p.rows, bytes, bytes, bytes + bytes % 2), 1,
                      reinterpret_cast<const std::byte*>(quantized.blocks()), payload->data);
    return payload;
  }

  // FC1 rounds these again, which changes no value.
  template <Device D, mx::Quantizable X>
  static Array unpack(const Array& payload, Index length, const CallSite& site) {
    Rank& rank = payload->rank();
    const Index rows = payload->box.extent[0];
    const Index bytes = length / mx::block_values * mx::block_bytes;
    const Workspace blocks(rank, ceil_div(rows * bytes, 4) * 4, site);
    rank.queue().copy(strided_rows(rows, bytes, bytes + bytes % 2, bytes), 1, payload->data, blocks.data());
    Array tokens = local_matrix(rank, dtype_of<X>, rows, length, site);
    run_kernel<D>(rank.queue(),
                  mx::Dequantization<X>{rows * length / mx::block_values,
                                        reinterpret_cast<const mx::Block*>(blocks.data()), tokens->as<X>()});
    return tokens;
  }
};

}  // namespace detail

namespace op {

// A layer's operation is inferred as the plain one is, and its weights must also keep their blocks whole.
template <class Op, BlockScaling Rule>
  requires requires { typename Op::template with_gemm<mx::Gemm<Rule>>; }
struct quantized<Op, Mxfp8<Rule>> : Op::template with_gemm<mx::Gemm<Rule>> {
  using Plain = typename Op::template with_gemm<mx::Gemm<Rule>>;

  static constexpr Status check_blocks(const Layout& fc1, const Layout& fc2) {
    return Op::fc1 == Op::fc2 ? rules::rowwise_and_columnwise(fc1, 1, 2) : rules::block_mlp(fc1, fc2, Op::lead);
  }

  template <class X, class... Args>
  static constexpr InferResult infer() {
    if constexpr (constexpr Status status = rules::block_elements(Traits<X>::declared.dtype); !status.ok()) {
      return status;
    } else {
      const InferResult plain = Infer<Op, X, typename Unblocked<Args>::type...>::outcome;
      const Status blocks =
          plain.ok()
              ? check_blocks(Traits<typename Nth<Op::fc1 - 1, typename Unblocked<Args>::type...>::type>::declared,
                             Traits<typename Nth<Op::fc2 - 1, typename Unblocked<Args>::type...>::type>::declared)
              : plain.status;
      return blocks.ok() ? plain : blocks;
    }
  }

  template <Device D>
  auto forward(const Context<D>& ctx, const auto&... tensors) const {
    const TensorImpl& first = *ctx->call->given(Op::fc1);
    require(check_blocks(first.layout, ctx->call->given(Op::fc2)->layout), first.mesh, ctx->site);
    return Plain::forward(ctx, tensors...);
  }
};

}  // namespace op
}  // namespace typeshard
