// What the gradient rules compute with: arrays in float or double, whatever type they are stored in.
#pragma once

#include <concepts>
#include <cstdint>
#include <utility>

#include "typeshard/autograd/sums.hpp"
#include "typeshard/core/gradient_arguments.hpp"

namespace typeshard::detail::autograd {

inline Span span_of(const Box& box, int begin, int end) {
  return {product(box.extent, 0, begin), product(box.extent, begin, end), product(box.extent, end, box.dims)};
}

// Walks a span beside an array that lacks its middle.
inline Loops<2> beside(const Span& span) {
  Loops<2> loops;
  loops.nest(span.outer, {span.length * span.inner, span.inner});
  loops.nest(span.length, {span.inner, 0});
  loops.nest(span.inner, {1, 1});
  return loops;
}

// Nothing here checks a rule: each function works on the pieces as they are.
template <Device D, std::floating_point W>
struct Arithmetic {
  static Array like(const TensorImpl& x, const CallSite& site) {
    return allocate(x.mesh, as_type(x.layout, dtype_of<W>), x.box, site);
  }

  // Room for a result that a kernel can write over x, which the caller holds once and needs no longer.
  static Array over(const Array& x, const CallSite& site) { return is_free(x) ? x : like(*x, site); }

  static Array wide(const Array& x, const CallSite& site) {
    if (x->layout.dtype == DType::bf16) return compute::convert_piece<D, W, bf16>(x, site);
    if (x->layout.dtype == DType::f16) return compute::convert_piece<D, W, f16>(x, site);
    return x->layout.dtype == DType::f32 ? compute::convert_piece<D, W, float>(x, site) : x;
  }

  static Array convert(const Array& x, DType to, const CallSite& site) {
    if (x->layout.dtype == to) return x;
    if (to == DType::bf16) return compute::convert_piece<D, bf16, W>(wide(x, site), site);
    if (to == DType::f16) return compute::convert_piece<D, f16, W>(wide(x, site), site);
    return to == DType::f32 ? compute::convert_piece<D, float, W>(wide(x, site), site) : wide(x, site);
  }

  template <Binary Op, Element Out = W>
  static void apply(const TensorImpl& out, const Loops<2>& loops, Input<W> a, Input<W> b) {
    Kernels<D>::template binary<Op>(out.rank().queue(), loops, out.as<Out>(), a, b, Guard{});
  }

  static Input<W> of(const Array& x) { return Input<W>{x->template as<const W>()}; }

  // b stretches to a.
  template <Binary Op>
  static Array map(const Array& a, const Array& b, const CallSite& site) {
    Array out = like(*a, site);
    const int dims = a->box.dims;
    apply<Op>(*out, compute::broadcast_loops<2>(a->box, dims, {&a->box, &b->box}, {dims, b->box.dims}), of(a), of(b));
    return out;
  }

  static Array add(Array a, const Array& b, const CallSite& site) {
    const DType type = a->layout.dtype;
    a = wide(a, site);
    const Array sum = over(a, site);
    apply<Binary::add>(*sum, dense_copy(a->box.count), of(a), of(wide(b, site)));
    return convert(sum, type, site);
  }

  static Array scale(const Array& x, double factor, const CallSite& site) {
    const Array out = like(*x, site);
    apply<Binary::multiply>(*out, dense_copy(x->box.count), of(wide(x, site)), {nullptr, static_cast<W>(factor)});
    return convert(out, x->layout.dtype, site);
  }

  static Combine combine(DType type) {
    if constexpr (std::same_as<W, float>) {
      if (type == DType::bf16) return Backend<D>::template combine<bf16, Reduction::sum>;
      if (type == DType::f16) return Backend<D>::template combine<f16, Reduction::sum>;
    }
    return Backend<D>::template combine<W, Reduction::sum>;
  }

  // Collective: x with these of its Partial axes reduced.
  static Array reduced(const Array& x, Mask axes, const CallSite& site) {
    if (axes == 0) return x;
    Combine kernel = combine(dtype_of<W>);
    if (reduction_of(x->layout) == Reduction::max) kernel = Backend<D>::template combine<W, Reduction::max>;
    if (reduction_of(x->layout) == Reduction::min) kernel = Backend<D>::template combine<W, Reduction::min>;
    return move_to(*x, {x->mesh, replicated_on(x->layout, axes), kernel}, site);
  }

  static void sum_into(const TensorImpl& out, const Span& span, const TensorImpl& x) {
    Kernels<D>::template reduce<Reduction::sum>(x.rank().queue(), span.outer, span.length, span.inner, out.as<W>(),
                                                x.as<const W>(), W{1});
  }

  // Collective: the sums over dimensions [begin, end), which the ranks along `axes` then add up.
  static Array total(const Array& x, int begin, int end, Mask axes, const CallSite& site) {
    const Layout layout = rules::reduce_range(rules::Reduce::sum, x->layout, begin, end).layout;
    const Array sums = allocate(x->mesh, summed_on(layout, axes), site);
    sum_into(*sums, span_of(x->box, begin, end), *x);
    return reduced(sums, axes, site);
  }

  // Undoes broadcasting: sums the piece in `x`, which has the extents of `from`, down to those of `to`.
  static Array sum_to(Array x, Box from, const Box& to, const CallSite& site) {
    const auto is_stretched = [&](int d) {
      const int own = d - from.dims + to.dims;
      return from.extent[d] != (own < 0 ? 1 : to.extent[own]);
    };
    for (int begin = 0; begin < from.dims; ++begin) {
      if (!is_stretched(begin)) continue;
      int end = begin;
      while (end < from.dims && is_stretched(end)) ++end;
      const Span span = span_of(from, begin, end);
      Array sums = room(x->mesh, span.outer * span.inner, site);
      sum_into(*sums, span, *x);
      x = std::move(sums);
      for (int d = begin; d < end; ++d) from.extent[d] = 1;
    }
    return x;
  }

  template <Floating T = W>
  static Array room(const DeviceMesh& mesh, Index count, const CallSite& site) {
    const Layout flat{dtype_of<T>, 1, 0, {count}};
    return allocate(mesh, flat, whole_box(flat), site);
  }

  // Collective: gives g in equal parts to the elements of x that equal `best`, and 0 to the others. The candidates
  // lie along dimensions [begin, end), and on the ranks along `axes`.
  static Array to_winners(const Array& g, const Array& x, const Array& best, int begin, int end, Mask axes,
                          const CallSite& site) {
    const Loops<2> loops = beside(span_of(x->box, begin, end));
    const Array flags = allocate(x->mesh, as_type(whole_layout(x->layout), DType::i32), x->box, site);
    apply<Binary::equal, std::int32_t>(*flags, loops, of(x), of(best));
    Array winners = compute::convert_piece<D, W, std::int32_t>(flags, site);
    const Array share = map<Binary::divide>(g, total(winners, begin, end, axes, site), site);
    apply<Binary::multiply>(*winners, loops, of(winners), of(share));
    return winners;
  }

  // The gradient g of a Partial maximum or minimum, as that of this rank's term.
  static Array to_winning_terms(const Array& g, const Array& terms, const CallSite& site) {
    const Array x = wide(terms, site);
    const Mask axes = partial_axes(x->layout);
    return convert(to_winners(wide(g, site), x, reduced(x, axes, site), 0, 0, axes, site), g->layout.dtype, site);
  }
};

// A step's turn, as the rules that compute in W see it.
template <Device D, std::floating_point W>
struct Operands : Arithmetic<D, W> {
  BackwardContext& pass;
  const Derivative& about;
  const CallSite& site = pass.site();

  Array gradient() const { return this->wide(pass.gradient(), site); }
  Array saved(int k) const { return this->wide(pass.saved(k), site); }
  Array take_saved(int k) const { return this->wide(pass.take_saved(k), site); }

  // Room for the gradient of this rank's piece of operand k.
  Array piece_for(int k, const DeviceMesh& mesh) const {
    return allocate(mesh, as_type(pass.layout(k), dtype_of<W>), site);
  }

  // `part` has the extents of `box`, to which operand k was stretched.
  void give_summed(int k, const Array& part, const Box& box) const {
    if (pass.wants(k)) pass.give_piece(k, this->sum_to(part, box, own_box(part->mesh, pass.layout(k)), site));
  }
  void give_summed(int k, const Array& part) const { give_summed(k, part, part->box); }
};

// Calls visit(T{}) with a type of the size of x's integers, whose sign no gradient depends on.
template <class Visit>
void with_integers(const TensorImpl& x, Visit visit) {
  if (x.element_size() == 4) {
    visit(std::int32_t{});
  } else {
    visit(std::int64_t{});
  }
}

}  // namespace typeshard::detail::autograd
