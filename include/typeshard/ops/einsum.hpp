// Sums of products, written as an equation. No communication: summing over a split dimension gives a Partial sum.
#pragma once

#include <utility>

#include "typeshard/ops/op.hpp"
#include "typeshard/sharding/equation.hpp"

namespace typeshard {
namespace detail {

// A rank's piece by its labels. One that is repeated walks a diagonal, and a dimension that broadcasts has none.
struct LabelledPiece {
  Array array;
  Mask labels = 0;
  Index stride[max_labels] = {};
  bool has_diagonal = false;
};

// One product, or one of its gradients, as GEMMs of operands that are packed to [batch, rows or columns, contracted].
class Contraction {
 public:
  // Each layout may be null.
  Contraction(const OpState& state, const Subscripts (&subscripts)[3], const Layout* const (&layouts)[3])
      : state_(state), subscripts_(subscripts) {
    for (Index& length : whole_) length = 1;
    for (Index& length : length_) length = 1;
    for (int t = 0; t < 3; ++t) {
      for (int d = 0; layouts[t] != nullptr && d < layouts[t]->dims; ++d) {
        const int label = subscripts[t].label[d];
        if (layouts[t]->extent[d] == 1 && axes_splitting(*layouts[t], bit(d)) == 0) continue;
        whole_[label] = layouts[t]->extent[d];
        length_[label] = range_of(*layouts[t], d, state.mesh.coordinate()).extent;
      }
    }
  }

  // Writes tensor number `output` from the other two, of which the second operand may be absent.
  template <Device D, Element T>
  void run(const Array (&pieces)[3], int output) const {
    const int first = output == 2 ? 0 : 2, second = output == 1 ? 0 : 1;
    const LabelledPiece a = labelled(first, pieces[first]), b = labelled(second, pieces[second]);
    const LabelledPiece c = labelled(output, pieces[output]);
    if (size(c.labels) == 0) return;
    const Mask batch = a.labels & b.labels & c.labels, inner = a.labels & b.labels & ~batch;
    const Mask rows = a.labels & c.labels & ~batch, columns = b.labels & c.labels & ~batch;
    Array product = packed<D, T>(a, batch, rows, inner);
    if (b.array) {
      const Array left = std::move(product), right = packed<D, T>(b, batch, columns, inner);
      const Index count = size(batch), m = size(rows), n = size(columns), k = size(inner);
      const Copy out = loops(c, {batch, rows, columns}, c.labels);
      const bool is_in_place = is_one_run(out) && !c.has_diagonal;
      product = is_in_place ? c.array : allocate_flat(state_.mesh, dtype_of<T>, count * m * n, state_.site);
      multiply<D, T>({m, n, k, left->as<T>(), right->as<T>(), nullptr, product->as<T>()}, count);
      if (is_in_place) return;
    }
    if (c.has_diagonal) fill_identity(*c.array, Reduction::sum);
    copy(*product, *c.array, loops(c, {batch, rows, columns}, c.labels));
  }

 private:
  template <Device D, Element T>
  void multiply(Product<T, T> p, Index count) const {
    if (p.k == 1 && count * p.m * p.n > 0) {
      Loops<2> outer;
      const Index m = p.m, n = p.n;
      outer.nest(count, {m, n});
      outer.nest(m, {1, 0});
      outer.nest(n, {0, 1});
      return Kernels<D>::map(state_.queue(), Times{}, outer, p.c, Input<T>{p.a}, Input<T>{p.b});
    }
    for (Index i = 0; i < count; ++i, p.a += p.m * p.k, p.b += p.n * p.k, p.c += p.m * p.n) {
      gemm<D, Transpose::nt>(state_.rank(), p, state_.site);
    }
  }

  // Sums over the labels that are in none of the three groups.
  template <Device D, Element T>
  Array packed(const LabelledPiece& x, Mask batch, Mask own, Mask inner) const {
    const Mask summed = x.labels & ~(batch | own | inner);
    Copy in;
    for (const Mask group : {batch, own, inner, summed}) {
      for (int l = 0; l < max_labels; ++l) {
        if (has(group, l)) in.nest(length_[l], {x.stride[l], 0});
      }
    }
    const Index count = size(x.labels), kept = size(x.labels & ~summed);
    Array dense = x.array;
    if (in = with_dense_side(in, 1); count > 0 && !is_one_run(in)) {
      dense = allocate_flat(state_.mesh, dtype_of<T>, count, state_.site);
      copy(*x.array, *dense, in);
    }
    if (size(summed) == 1) return dense;
    Array sums = allocate_flat(state_.mesh, dtype_of<T>, kept, state_.site);
    Kernels<D>::template reduce<Reduction::sum>(state_.queue(), Span{kept, size(summed), 1}, sums->as<T>(),
                                                dense->as<const T>(), Wide<T>{1});
    return sums;
  }

  // From a dense array of the three groups into c, which repeats it along any other label.
  Copy loops(const LabelledPiece& c, const Mask (&groups)[3], Mask labels) const {
    Index from[max_labels] = {};
    for (Index g = 2, stride = 1; g >= 0; --g) {
      for (int l = max_labels - 1; l >= 0; --l) {
        if (has(groups[g], l)) from[l] = std::exchange(stride, stride * length_[l]);
      }
    }
    Copy out;
    while (labels != 0) {
      int outermost = first_of(labels);
      for (int l = 0; l < max_labels; ++l)
        outermost = has(labels, l) && c.stride[l] > c.stride[outermost] ? l : outermost;
      out.nest(length_[outermost], {from[outermost], c.stride[outermost]});
      labels &= ~bit(outermost);
    }
    return out;
  }

  LabelledPiece labelled(int t, const Array& x) const {
    LabelledPiece piece{x};
    const Strides strides = x ? row_major_strides(x->box) : Strides{};
    for (int d = 0; x && d < x->box.dims; ++d) {
      const int label = subscripts_[t].label[d];
      if (x->layout.extent[d] != whole_[label] || (x->box.extent[d] == 1 && length_[label] != 1)) continue;
      piece.has_diagonal = piece.has_diagonal || has(piece.labels, label);
      piece.labels |= bit(label);
      piece.stride[label] += strides.at[d];
    }
    return piece;
  }

  Index size(Mask labels) const {
    Index count = 1;
    for (int l = 0; l < max_labels; ++l) count *= has(labels, l) ? length_[l] : 1;
    return count;
  }

  const OpState& state_;
  const Subscripts (&subscripts_)[3];
  // Of each label: in the whole tensors, and on this rank.
  Index whole_[max_labels], length_[max_labels];
};

// Of one or two operands.
struct Einsum {
  static constexpr const char* name = "einsum";

  // The operands', and the result's.
  Subscripts subscripts[3];

  static constexpr Einsum step(const ParsedEquation& equation, int k, int count) {
    if (count == 1) return {{equation.operand(0), {}, equation.product(0)}};
    return {{equation.product(k - 1), equation.operand(k), equation.product(k)}};
  }

  constexpr Aligned rule(rules::OperandLayout a, rules::OperandLayout b) const {
    if (subscripts[2].dims > max_dims) return Status{rule::too_large, {{Label::dimensions, subscripts[2].dims}}};
    Pattern pattern;
    pattern.dtype = a.layout->dtype;
    for (const rules::OperandLayout& x : {a, b}) {
      if (x.layout == nullptr) continue;
      if (x.layout->dtype != pattern.dtype) return rules::refuse_elements(pattern.dtype, x.layout->dtype);
      const Subscripts& own = subscripts[pattern.count];
      Operand& operand = pattern.add(x, Role::factor, 0, x.units);
      for (int d = 0; d < own.dims; ++d) {
        operand.label[d] = own.label[d];
        if (has(own.repeated(), own.label[d])) operand.broadcasts &= ~bit(d);
      }
      pattern.whole |= own.repeated();
    }
    for (int d = 0; d < subscripts[2].dims; ++d) pattern.keep(subscripts[2].label[d], subscripts[2].label[d] + 1);
    return pattern;
  }
  Digest digest(const OpCall& /*call*/) const { return mix_bytes(0, subscripts, sizeof subscripts); }

  template <Device D, Element T>
  auto forward(const Context<D>& ctx, Out<T> y, In<T> a, In<T> b) const {
    Contraction(*ctx.operator->(), subscripts, {&a->layout, b ? &b->layout : nullptr, &y->layout})
        .template run<D, T>({array_of(a), array_of(b), array_of(y)}, 2);
    return ctx.save_for_backward(needed_by(bit(1), array_of(a)), needed_by(bit(0), array_of(b)));
  }

  template <Device D, Floating T>
  void backward(const Context<D>& ctx, Out<T> da, Out<T> db, In<T> dy, const Array& a, const Array& b) const {
    const Contraction gradient(*ctx.operator->(), subscripts,
                               {&ctx->grad->layout(0), &ctx->grad->layout(1), &dy->layout});
    if (da) gradient.template run<D, T>({array_of(da), b, array_of(dy)}, 0);
    if (db) gradient.template run<D, T>({a, array_of(db), array_of(dy)}, 1);
  }
};

template <Equation Text, int... Dims>
struct EinsumOf {
  static constexpr int count = sizeof...(Dims);
  static constexpr int dims[] = {Dims...};
  static constexpr ParsedEquation parsed{Text.text, dims, count};
};

// The product of operands 0 to K of an `EinsumOf`.
template <class Whole, int K>
struct einsum_step {
  static constexpr Aligned rule(rules::OperandLayout a, rules::OperandLayout b) {
    return Whole::parsed.is_valid() ? Einsum::step(Whole::parsed, K, Whole::count).rule(a, b) : Status{rule::equation};
  }
};

template <class Whole, int K, AnyTensor A, class B, class... Rest>
auto call_einsum(SourceLocation where, const A& a, const B& b, const Rest&... rest) {
  static constexpr Einsum step = Einsum::step(Whole::parsed, K, Whole::count);
  auto product = call_op<Infer<einsum_step<Whole, K>, A, B>>(where, step, a, b);
  if constexpr (sizeof...(Rest) > 0) {
    return call_einsum<Whole, K + 1>(where, product, rest...);
  } else {
    return product;
  }
}

template <AnyTensor X>
inline constexpr int dims_of = X::shape_type::dims;

}  // namespace detail

/// As in PyTorch: `einsum<"bij,bjk->bik">(a, b)`, with `...`, diagonals and an implied result. Operands have one
/// element type, and are multiplied from left to right. A letter that the result keeps stays split, and one that it
/// lacks gives `Partial<Sum>`; a diagonal is not split.
template <detail::Equation Text, detail::AnyTensor A>
auto einsum(const A& a, detail::SourceLocation where = {}) {
  return detail::call_einsum<detail::EinsumOf<Text, detail::dims_of<A>>, 0>(where, a,
                                                                            detail::Absent<typename A::element_type>{});
}
template <detail::Equation Text, detail::AnyTensor A, detail::AnyTensor B>
auto einsum(const A& a, const B& b, detail::SourceLocation where = {}) {
  return detail::call_einsum<detail::EinsumOf<Text, detail::dims_of<A>, detail::dims_of<B>>, 1>(where, a, b);
}
// A pack leaves no room for the caller's location.
template <detail::Equation Text, detail::AnyTensor... X>
  requires(sizeof...(X) > 2 && sizeof...(X) <= detail::max_operands)
auto einsum(const X&... operands) {
  return detail::call_einsum<detail::EinsumOf<Text, detail::dims_of<X>...>, 1>({}, operands...);
}

}  // namespace typeshard
