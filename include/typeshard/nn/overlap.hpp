// A tensor-parallel layer's product with the collective before or after it. Where that pays, the two run in chunks;
// the tape and the traffic are those of `redistribute` and `linear` either way.
#pragma once

#include <concepts>
#include <utility>

#include "typeshard/nn/weight.hpp"
#include "typeshard/ops/linear.hpp"
#include "typeshard/runtime/chunked_product.hpp"
#include "typeshard/tensor/redistribute.hpp"

namespace typeshard::detail {

// Connects a layer's redistributions to its `affine` operations.
class LayerOverlap final : OperandSource {
 public:
  // In an MLP, each chunk goes from its arrival through both products, and is on its way back while later ones arrive.
  // So the first product and the activation wait for the second product.
  explicit LayerOverlap(bool is_mlp = false) : is_mlp_(is_mlp) {}

  // `redistribute<A, Replicate>(x)`, which only `multiply` may read first.
  template <AnyAxis A, AnyTensor X>
  auto gather(const X& x, SourceLocation where) {
    using Gathered = decltype(redistribute<A, Replicate>(x, where));
    if constexpr (Traits<Gathered>::is_refused) {
      return Gathered();
    } else {
      return Gathered(start_gather(x, packed<Traits<Gathered>>, where));
    }
  }

  // For a product that cannot be cut into chunks.
  void finish_gather() {
    if (arriving_) std::exchange(arriving_, {})->for_each_block([](const Array& /*block*/) {});
  }

  // Between an MLP's products.
  template <class Op, AnyTensor X>
  auto activate(const Op& op, const X& x, SourceLocation where) {
    using Result = decltype(call_op(where, op, x));
    if constexpr (!Traits<Result>::is_refused) {
      using T = typename X::element_type;
      if (arriving_) {
        activation_ = &InfoFor<Op, typename X::device_type, Types<T>, T>::value;
        hidden_ = record_without_running(*activation_, array_of(x), where);
        return Result(Array(hidden_));
      }
    }
    return call_op(where, op, x);
  }

  // Redistributes to a `Result` what `project` returns, which is the result of `multiply` on `mesh`.
  template <AnyTensor Result, std::invocable Project>
  Result reduce(const DeviceMesh& mesh, Project project, SourceLocation where) {
    using Terms = decltype(project());
    mesh_ = &mesh;
    from_ = packed<Traits<Terms>>;
    to_ = packed<Traits<Result>>;
    combine_ = combine_for<Terms>();
    return Result(finish_reduction(project(), where));
  }

  // `is_repeated` says that ranks which gather together compute some of the same columns.
  [[gnu::noinline]] void multiply(const LocalProduct& product, decltype(GradFn::labels) labels_of,
                                  bool is_repeated = false) {
    const auto labels = [&] {
      const Array& bias = product.piece[3];
      return labels_of(product.piece[0]->layout, product.piece[1]->layout, bias ? &bias->layout : nullptr);
    };
    if (arriving_ && !is_mlp_) return std::exchange(arriving_, {})->multiply(product, labels(), 0, is_repeated);
    if (arriving_ && mesh_ == nullptr) {
      first_ = product;
      first_labels_ = labels();
      return multiply_part(first_, first_labels_, 0, arriving_->own_block());
    }
    if (mesh_ == nullptr) return product.run();
    const Layout whole = replicated_over(product.piece[2]->layout, *mesh_);
    const Layout from = with_placements(whole, from_);
    const Layout to = with_placements(whole, to_);
    if (mesh_->rank().chunk_size(*mesh_, partial_axes(from) & ~partial_axes(to)).rows == 0) return product.run();
    const Chunks chunks =
        arriving_ ? Chunks{arriving_->chunks().count, arriving_->chunks().dim, route_between(from, to).step[0]}
                  : chunks_of(*mesh_, from, to, labels(), 2);
    if (!chunks) return product.run();
    reduced_ = ChunkedReduction(product, labels(), {*mesh_, to, combine_}, chunks, arriving_ ? this : nullptr).result();
  }

  // What a quantised product has made of its input, which the layer's next one may share.
  Ref<Erased> prepared;

 private:
  // `of_output` differs from the rows of the gathered input, and of the hidden values, only in its last dimension.
  TYPESHARD_COLD Array block_for(const Box& of_output, Index index) override {
    const auto rows_of = [&](Box box) {
      box.count = 1;
      for (int d = 0; d < box.dims; box.count *= box.extent[d++]) {
        if (d + 1 >= of_output.dims) continue;
        box.offset[d] = of_output.offset[d];
        box.extent[d] = of_output.extent[d];
      }
      return box;
    };
    if (index >= 0) multiply_part(first_, first_labels_, 0, arriving_->block(index, rows_of(first_.piece[0]->box)));
    const Array input = block_of(*first_.piece[2], rows_of(first_.piece[2]->box), first_.site);
    const Layout local = local_layout(input->layout.dtype, input->box);
    const Array operands[max_operands] = {alias(*input, input->rank().alone(), local, whole_box(local))};
    const Array values = rematerialize_op(*activation_, nullptr, operands, first_.site);
    Array block = alias(*values, hidden_->mesh, hidden_->layout, rows_of(hidden_->box));
    const autograd::GradNode* origin = autograd::origin_of(*hidden_);
    if (recorder(hidden_->mesh) != nullptr && (origin == nullptr || !origin->is_rematerialized))
      store_block(*block, *hidden_);
    return block;
  }

  // Records y as the redistribution of x that `move` returns.
  template <std::invocable Move>
  static Released as_redistribution(const Array& x, const CallSite& site, Move move) {
    Traced traced = operation_span(site);
    const OpScope scope(x->rank(), site);
    enter_source(x, site);
    Array y = move();
    scope.finish(*y);
    record(*y, {&x}, redistribute_backward, site);
    trace_result(traced, y.get());
    return Released{y.release()};
  }

  [[gnu::noinline]] Released start_gather(const base::Handle& handle, Packed placements, SourceLocation where) {
    const CallSite site{"redistribute", where};
    const Array& x = array_of(handle);
    const Layout to = with_placements(usable_strided(x, site).layout, placements);
    Chunks chunks;
    if (x->rank().chunk_size(x->mesh, shard_axes(x->layout) & ~shard_axes(to)).rows > 0) {
      // Which dimensions are rows does not depend on the weight.
      const Layout weight = with_shape(x->mesh.grid().layout, to.dtype, {2, {1, to.extent[to.dims - 1]}});
      chunks = chunks_of(x->mesh, x->layout, to, op::linear<>::labels(to, weight, nullptr), 0);
    }
    if (!chunks) return redistributed(handle, placements, nullptr, where);
    return as_redistribution(x, site, [&] {
      arriving_ = Ref<ChunkedGather>(new ChunkedGather(x, to, chunks, 0, site));
      return arriving_->result();
    });
  }

  [[gnu::noinline]] Released finish_reduction(const base::Handle& terms, SourceLocation where) {
    if (!reduced_) return redistributed(terms, to_, combine_, where);
    return as_redistribution(array_of(terms), {"redistribute", where}, [&] { return std::move(reduced_); });
  }

  bool is_mlp_;
  Ref<ChunkedGather> arriving_;
  // What waits for an MLP's second product.
  LocalProduct first_;
  ProductLabels first_labels_;
  const OpInfo* activation_ = nullptr;
  Array hidden_;
  // Set once `reduce` has begun.
  const DeviceMesh* mesh_ = nullptr;
  Packed from_{}, to_{};
  Combine combine_ = nullptr;
  Array reduced_;
};

// `linear`, with the bias if the layer has one.
template <int Inputs = 1>
struct affine : op::linear<Inputs> {
  static constexpr const char* name = "a linear layer";
  static constexpr OpTraits traits{.optional = bit(2), .takes_any_split = true};

  LayerOverlap* overlap;

  template <Device D, Element X, Element W, Element B>
  auto forward(const Context<D>& ctx, Out<X> y, In<X> x, In<W> w, In<B> bias) const {
    overlap->multiply({.piece = {array_of(x), array_of(w), array_of(y), array_of(bias)},
                       .kernel = linear_kernel<D, X, W, B>,
                       .site = ctx->site,
                       .add = add_terms<D, X>},
                      affine::labels);
    return affine::save(ctx, array_of(x), array_of(w));
  }
};

// The operation that multiplies by a weight of type W.
template <int Inputs, AnyWeight W>
struct AffineFor {
  static affine<Inputs> with(LayerOverlap* overlap) { return {{}, overlap}; }
};

// `linear(redistribute<A, Replicate>(x), weight, bias)`.
template <AnyAxis A, AnyTensor X, AnyWeight W, AnyTensor B>
auto gather_and_multiply(LayerOverlap& overlap, const X& x, const W& weight, const B& bias, SourceLocation where) {
  return call_op(where, AffineFor<1, W>::with(&overlap), overlap.gather<A>(x, where), weight, bias);
}

// `redistribute<P...>(linear(x, weight, bias))`.
template <class... P, AnyTensor X, AnyWeight W, AnyTensor B>
auto multiply_and_reduce(LayerOverlap& overlap, const X& x, const W& weight, const B& bias, SourceLocation where) {
  using Terms = decltype(call_op(where, AffineFor<1, W>::with(nullptr), x, weight, bias));
  using Result = decltype(redistribute<P...>(Terms(), where));
  if constexpr (Traits<Result>::is_refused) {
    return Result();
  } else {
    const auto project = [&] { return call_op(where, AffineFor<1, W>::with(&overlap), x, weight, bias); };
    return overlap.reduce<Result>(described(array_of(x), {affine<>::name, where}).mesh, project, where);
  }
}

}  // namespace typeshard::detail
