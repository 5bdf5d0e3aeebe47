// The arithmetic that all gradients share. Only a program that asks for a gradient compiles it.
#pragma once

#include <concepts>

#include "typeshard/autograd/sums.hpp"
#include "typeshard/backend/cpu/math.hpp"
#include "typeshard/runtime/context.hpp"

namespace typeshard::detail {

struct Plus : Vectorized {
  template <Numeric V>
  TYPESHARD_KERNEL V operator()(const V& a, const V& b) const {
    return V(math::wrapping(a) + math::wrapping(b));
  }
};

struct Times : Vectorized {
  template <Numeric V>
  TYPESHARD_KERNEL V operator()(const V& a, const V& b) const {
    return V(math::wrapping(a) * math::wrapping(b));
  }
};

struct Quotient : Vectorized {
  TYPESHARD_KERNEL auto operator()(const Numeric auto& a, const Numeric auto& b) const { return a / b; }
};

template <Device D, Element To, Element From>
void cast_into(const TensorImpl& y, const TensorImpl& x) {
  using Function = std::conditional_t<std::same_as<Wide<To>, Wide<From>>, Identity, ScalarIdentity>;
  Kernels<D>::map(x.rank().queue(), Function{}, DenseLoop{x.box.count}, y.as<To>(), Input<From>{x.as<From>()});
}

// Converts this rank's piece, whatever its placements.
template <Device D, Element To, Element From>
Array cast_piece(const Array& x, const CallSite& site) {
  if constexpr (dtype_of<To> == dtype_of<From>) {
    return x;
  } else {
    Array y = allocate(x->mesh, as_type(x->layout, dtype_of<To>), x->box, site);
    cast_into<D, To, From>(*y, *x);
    return y;
  }
}

// 1 where x equals the extremum, else 0.
struct IsExtremum : Vectorized {
  template <Numeric V>
  TYPESHARD_KERNEL V operator()(const V& x, const V& best) const {
    return x == best ? V{} + 1 : V{};
  }
};

struct ShareAmongTies : Vectorized {
  template <Numeric V>
  TYPESHARD_KERNEL V operator()(const V& is_extremum, const V& dy, const V& ties) const {
    return is_extremum * (dy / ties);
  }
};

// Collective: the gradient of a maximum or a minimum, which the elements of x that equal `best` share equally. They
// lie along dimensions [begin, end), and on the ranks along `axes`.
template <Device D, Floating T>
void extremum_backward(const TensorImpl& dx, const TensorImpl& dy, const TensorImpl& x, const TensorImpl& best,
                       int begin, int end, Mask axes, const CallSite& site) {
  using W = Wide<T>;
  Queue& queue = x.rank().queue();
  const Span span = span_of(x.box, begin, end);
  const Array mask = allocate(x.mesh, as_type(x.layout, dtype_of<W>), x.box, site);
  const Array own =
      allocate(x.mesh, partial_on(as_type(best.layout, dtype_of<W>), axes, Reduction::sum), best.box, site);
  Kernels<D>::map(queue, IsExtremum{}, span_loops<2>(span, bit(1)), mask->as<W>(), Input<T>{x.as<T>()},
                  Input<T>{best.as<T>()});
  Kernels<D>::template reduce<Reduction::sum>(queue, span, own->as<W>(), mask->as<const W>(), W{1});
  const Array ties = all_reduced<D, W, Reduction::sum>(own, axes, site);
  Kernels<D>::map(queue, ShareAmongTies{}, span_loops<3>(span, bit(1) | bit(2)), dx.as<T>(), Input<W>{mask->as<W>()},
                  Input<T>{dy.as<T>()}, Input<W>{ties->as<W>()});
}

namespace autograd {

// The functions of `GradKernels`, for the types whose arithmetic is done in W.
template <Device D, std::floating_point W>
struct GradKernelsIn {
  // Calls visit(T{}) for the element type.
  template <class Visit>
  static auto with_type(DType type, Visit visit) {
    if constexpr (std::same_as<W, float>) {
      if (type == DType::bf16) return visit(bf16{});
      if (type == DType::f16) return visit(f16{});
    }
    return visit(W{});
  }

  static Array wide(const Array& x, const CallSite& site) {
    if (x->layout.dtype == DType::bf16) return cast_piece<D, W, bf16>(x, site);
    if (x->layout.dtype == DType::f16) return cast_piece<D, W, f16>(x, site);
    return x->layout.dtype == DType::f32 ? cast_piece<D, W, float>(x, site) : x;
  }

  static Array convert(const Array& x, DType to, const CallSite& site) {
    if (x->layout.dtype == to) return x;
    if (to == DType::bf16) return cast_piece<D, bf16, W>(wide(x, site), site);
    if (to == DType::f16) return cast_piece<D, f16, W>(wide(x, site), site);
    return to == DType::f32 ? cast_piece<D, float, W>(wide(x, site), site) : wide(x, site);
  }

  static Array add(Array a, const Array& b, const CallSite& site) {
    Array sum = is_free(a) ? a : allocate(a->mesh, a->layout, a->box, site);
    with_type(a->layout.dtype, [&]<class T>(T /*type*/) {
      Kernels<D>::map(a->rank().queue(), Plus{}, DenseLoop{a->box.count}, sum->as<T>(), Input<T>{a->as<T>()},
                      Input<T>{b->as<T>()});
    });
    return sum;
  }

  // For a loss or a seed, so it is not worth a kernel for each type.
  static Array scale(const Array& x, double factor, const CallSite& site) {
    const Array in = wide(x, site);
    const Array out = allocate(in->mesh, in->layout, in->box, site);
    Kernels<D>::map(x->rank().queue(), Times{}, DenseLoop{x->box.count}, out->as<W>(), Input<W>{in->as<W>()},
                    Input<W>{nullptr, static_cast<W>(factor)});
    return convert(out, x->layout.dtype, site);
  }

  static Combine combine(DType type) {
    return with_type(type,
                     []<class T>(T /*type*/) -> Combine { return Backend<D>::template combine<T, Reduction::sum>; });
  }

  // A sum is rounded once, so it stays in 16 bits only if that is the type asked for and one pass makes it.
  static Array sum_to(Array x, Box from, const Box& to, DType type, const CallSite& site) {
    const auto is_broadcast = [&](int d) {
      const int own = d - from.dims + to.dims;
      return from.extent[d] != (own < 0 ? 1 : to.extent[own]);
    };
    for (int begin = 0; begin < from.dims; ++begin) {
      if (!is_broadcast(begin)) continue;
      int end = begin;
      while (end < from.dims && is_broadcast(end)) ++end;
      const Span span = span_of(from, begin, end);
      if (span.outer * span.inner != to.count || x->layout.dtype != type) x = wide(x, site);
      Array sums = allocate_flat(x->mesh, x->layout.dtype, span.outer * span.inner, site);
      with_type(x->layout.dtype, [&]<class T>(T /*type*/) {
        Kernels<D>::template reduce<Reduction::sum>(x->rank().queue(), span, sums->as<T>(), x->as<const T>(), W{1});
      });
      x = std::move(sums);
      for (int d = begin; d < end; ++d) from.extent[d] = 1;
    }
    return x;
  }

  static DType gemm_type([[maybe_unused]] Queue& queue, DType a, DType b) {
    bool is_native = Kernels<D>::has_half_backward_gemm;
    if constexpr (!holds_data<D>) is_native = Kernels<D>::is_gpu(queue);
    return is_native && a == b ? a : dtype_of<W>;
  }

  static void gemm(const GradGemm& p, const CallSite& site) {
    const auto run = [&]<class T>(T /*type*/) {
      Product<T, T> problem{
          p.m, p.n, p.k, p.a.as<T>() + p.a_first, p.b.as<T>() + p.b_first, nullptr, p.c.as<T>() + p.c_first};
      problem.accumulate = p.accumulate;
      if (p.how == Transpose::nt) detail::gemm<D, Transpose::nt>(p.c.rank(), problem, site);
      if (p.how == Transpose::nn) detail::gemm<D, Transpose::nn>(p.c.rank(), problem, site);
      if (p.how == Transpose::tn) detail::gemm<D, Transpose::tn>(p.c.rank(), problem, site);
    };
    if constexpr (Kernels<D>::has_half_backward_gemm) {
      with_type(p.c.layout.dtype, run);
    } else {
      run(W{});
    }
  }

  static Array to_winning_terms(const Array& dy, const Array& terms, const CallSite& site) {
    const Array x = wide(terms, site);
    const Mask axes = partial_axes(x->layout);
    const Array best = reduction_of(x->layout) == Reduction::max ? all_reduced<D, W, Reduction::max>(x, axes, site)
                                                                 : all_reduced<D, W, Reduction::min>(x, axes, site);
    const Array dx = allocate(x->mesh, best->layout, x->box, site);
    extremum_backward<D, W>(*dx, *wide(dy, site), *x, *best, 0, 0, axes, site);
    return convert(dx, dy->layout.dtype, site);
  }

  static constexpr GradKernels table{convert, add, scale, combine, sum_to, gemm_type, gemm, to_winning_terms};
};

}  // namespace autograd
}  // namespace typeshard::detail
