// Quantises and decodes arrays, and forms the three products of a linear layer in MXFP8.
#pragma once

#include <cstddef>
#include <type_traits>
#include <utility>

#include "typeshard/compute/products.hpp"
#include "typeshard/quant/array.hpp"

namespace typeshard::detail::mx {

// Rounds every piece where it lies. `layout` is the result's, and has x's values in x's order.
template <Device D, Quantizable T>
[[gnu::noinline]] Array quantize_piece(const TensorImpl& x, const Layout& layout, BlockScaling rule,
                                       const CallSite& site) {
  Array result = allocate_blocks(x.mesh, layout, own_box(x.mesh, layout), site);
  BlockKernels<D>::quantize(x.rank().queue(),
                            Quantization<T>{1, x.box.count, x.as<const T>(), false, rule, result->as<Block>()});
  return result;
}

// Dropping the gradient in silence would leave a parameter untrained.
inline void require_untracked(const Array& x, const CallSite& site) {
  if (!is_tracked(x)) return;
  fail_on(x->rank().index(), site,
          "typeshard: a quantised tensor carries no gradient; train with linear(x, w, Mxfp8<>{}) or a layer of that "
          "precision, or quantise under NoGrad",
          "");
}

template <Device D, Quantizable T>
[[gnu::noinline]] Array quantize(const Array& x, BlockScaling rule, const CallSite& site) {
  const Traced traced = operation_span(site);
  const OpScope scope = scope_of(x, site);
  const DeviceMesh& mesh = enter({&x}, site);
  check_arguments(mesh, {static_cast<Digest>(rule)}, site);
  const InferResult outcome = rules::quantize(x->layout);
  require(outcome.status, mesh, site);
  require_untracked(x, site);
  return finished(scope, quantize_piece<D, T>(*x, outcome.layout, rule, site), site);
}

template <Device D, Quantizable T>
[[gnu::noinline]] Array dequantize(const Array& x, const CallSite& site) {
  const Traced traced = operation_span(site);
  const OpScope scope = scope_of(x, site);
  Array y = compute::allocate_result(rules::dequantize(x->layout, dtype_of<T>), enter({&x}, site), site);
  BlockKernels<D>::dequantize(x->rank().queue(),
                              Dequantization<T>{1, blocks_in(x->box), x->as<Block>(), 0, y->as<T>()});
  return finished(scope, std::move(y), site);
}

// A quantised copy of a matrix, for the length of one product.
template <Device D>
class Rounded {
 public:
  template <Quantizable T>
  Rounded(Rank& rank, Quantization<T> p, const CallSite& site)
      : memory_(rank, ceil_div(p.rows * p.blocks() * block_bytes, 4) * 4, site) {
    p.out = reinterpret_cast<Block*>(memory_.data());
    BlockKernels<D>::quantize(rank.queue(), p);
  }

  const Block* blocks() const { return reinterpret_cast<const Block*>(memory_.data()); }

 private:
  Workspace memory_;
};

// The products of x [rows, in], w [out, in] and y [rows, out]. Each quantises its operands from the originals, in
// blocks along the dimension that it contracts.
template <Device D, Quantizable X>
struct Layer {
  Rank& rank;
  Index rows, out, in;
  BlockScaling rule;
  const CallSite& site;

  void forward(const Block* x, const Block* w, X* y) const { multiply(rows, out, in, x, w, y); }
  void forward(const X* x, const Block* w, X* y) const { forward(by_rows(x, rows, in).blocks(), w, y); }
  template <Quantizable W>
  void forward(const X* x, const W* w, X* y) const {
    forward(x, by_rows(w, out, in).blocks(), y);
  }

  template <Quantizable W>
  void input_gradient(const X* dy, const W* w, X* dx) const {
    multiply(rows, in, out, by_rows(dy, rows, out).blocks(), by_columns(w, out, in).blocks(), dx);
  }

  // A stored weight has no original to round along its outputs, so its values are used as they are, a few columns at a
  // time.
  void input_gradient(const X* dy, const Block* w, X* dx) const {
    using W = std::conditional_t<Half<X>, bf16, float>;
    const Index blocks = in / block_values;
    const Index width = min(blocks, max(2, (Index{1} << 16) / max(out, 1)));
    const Workspace panel(rank, out * width * block_values * Index{sizeof(W)}, site);
    const Workspace tile(rank, rows * width * block_values * Index{sizeof(X)}, site);
    for (Index first = 0; rows > 0 && first < blocks; first += width) {
      const Dequantization<W> part{out, min(width, blocks - first), w + first, blocks,
                                   reinterpret_cast<W*>(panel.data())};
      const Index columns = part.blocks * block_values;
      BlockKernels<D>::dequantize(rank.queue(), part);
      compute::multiply<D, Transpose::nn>(
          rank, detail::Product<X, W>{rows, columns, out, dy, part.out, nullptr, reinterpret_cast<X*>(tile.data())},
          site);
      Copy loops = dense_copy(1, 0, first * block_values);
      loops.nest(rows, {columns, in});
      loops.nest(columns, {1, 1});
      rank.queue().copy(loops, sizeof(X), tile.data(), reinterpret_cast<std::byte*>(dx));
    }
  }

  void weight_gradient(const X* dy, const X* x, X* dw) const {
    multiply(out, in, rows, by_columns(dy, rows, out).blocks(), by_columns(x, rows, in).blocks(), dw);
  }

 private:
  // Both take a matrix [height, width].
  template <Quantizable T>
  Rounded<D> by_rows(const T* x, Index height, Index width) const {
    return Rounded<D>(rank, Quantization<T>{height, width, x, false, rule, nullptr}, site);
  }
  template <Quantizable T>
  Rounded<D> by_columns(const T* x, Index height, Index width) const {
    return Rounded<D>(rank, Quantization<T>{width, height, x, true, rule, nullptr}, site);
  }

  [[gnu::noinline]] void multiply(Index m, Index n, Index k, const Block* a, const Block* b, X* c) const {
    if (m == 0 || n == 0) return;
    if (k == 0) return rank.queue().fill(reinterpret_cast<std::byte*>(c), m * n, sizeof(X), 0);
    const Product<X> p{m, n, ceil_div(k, block_values), a, b, c};
    const Workspace workspace(rank, BlockKernels<D>::product_scratch_bytes(rank.queue(), p), site);
    BlockKernels<D>::product(rank.queue(), p, workspace.data());
  }
};

// How an operand of `linear` lies in memory.
template <class T>
concept Stored = Quantizable<T> || std::same_as<T, Block>;

template <Stored T>
Array fit_operand(const Aligned& aligned, int k, const Array& x, const CallSite& site) {
  const Layout layout = fitted_layout(aligned.pattern, aligned.agreed, k);
  return std::same_as<T, Block> ? fit_blocks(x, layout, site) : compute::fit(x, layout, site);
}

// Of x [batch..., in...] and w [out..., in...], as this rank holds them.
struct LinearSizes {
  Index rows, out, in;

  LinearSizes(const Box& x, const Box& w, int inputs)
      : rows(product(x.extent, 0, x.dims - inputs)),
        out(product(w.extent, 0, w.dims - inputs)),
        in(product(w.extent, w.dims - inputs, w.dims)) {}
};

// Uses: x, w. Rounding is not linear, so the terms of a Partial gradient are summed first.
template <Device D, Quantizable X, Stored W>
void linear_gradient(BackwardContext& pass, const LinearSizes& n, BlockScaling rule) {
  const Array g = pass.whole_gradient();
  const Layer<D, X> layer{g->rank(), n.rows, n.out, n.in, rule, pass.site()};
  for (int k = 0; k < 2; ++k) {
    if (!pass.wants(k)) continue;
    Layout layout = pass.layout(k);
    layout.dtype = dtype_of<X>;
    const Array d = allocate(g->mesh, layout, pass.site());
    const Array other = pass.saved(1 - k);
    if (k == 0) layer.input_gradient(g->as<const X>(), other->as<const W>(), d->as<X>());
    if (k == 1) layer.weight_gradient(g->as<const X>(), other->as<const X>(), d->as<X>());
    pass.give_piece(k, d);
  }
}

// The result is in x's element type, or in float if x is quantised.
template <Device D, Stored X, Stored W>
[[gnu::noinline]] Array linear(const Array& x, const Array& w, int in, BlockScaling rule, const CallSite& site) {
  const Traced traced = operation_span(site);
  constexpr bool is_stored = std::same_as<W, Block>;
  using Y = std::conditional_t<std::same_as<X, Block>, float, X>;
  const DeviceMesh& mesh = enter({&x, &w}, site);
  check_arguments(mesh, {argument_bits(in), static_cast<Digest>(rule)}, site);
  InferResult outcome = rules::block_linear(x->layout, w->layout, in, is_stored);
  outcome.layout.dtype = dtype_of<Y>;
  Array y = compute::allocate_result(outcome, mesh, site);
  const Aligned aligned = rules::linear(x->layout, w->layout, nullptr, in);
  const Array input = fit_operand<X>(aligned, 0, x, site);
  const Array weight = fit_operand<W>(aligned, 1, w, site);
  const LinearSizes n(input->box, weight->box, in);
  Layer<D, Y>{mesh.rank(), n.rows, n.out, n.in, rule, site}.forward(input->as<const X>(), weight->as<const W>(),
                                                                    y->as<Y>());
  if constexpr (Quantizable<X>) {
    if (Tape* tape = recorder(mesh)) {
      // The tape cannot slice blocks, so it keeps a stored weight as it was fitted.
      const Use second = is_stored ? Use{&weight, bit(0)} : Use{&w, bit(0), weight.get()};
      tape->record(
          y, {{&x, is_stored ? 0 : bit(1), input.get()}, second},
          [n, rule](BackwardContext& pass) { linear_gradient<D, X, W>(pass, n, rule); }, site);
    }
  }
  return y;
}

// x [..., K] as [..., K / 32, 32].
[[gnu::noinline]] inline Array in_blocks(const Array& x, const CallSite& site) {
  const InferResult outcome = rules::in_blocks(usable(x, site).layout);
  require(outcome.status, x->mesh, site);
  const Derivative gradient{Derivative::Of::reshape};
  return with_value_of(reinterpret(*x, x->mesh, outcome.layout, own_box(x->mesh, outcome.layout), site), x, &gradient,
                       site);
}

}  // namespace typeshard::detail::mx
