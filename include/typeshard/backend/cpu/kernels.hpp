// The primitives that every device supplies, on the CPU. The comments here hold for all devices.
#pragma once

#include <cstddef>

#include "typeshard/backend/cpu/backend.hpp"
#include "typeshard/backend/cpu/gemm.hpp"
#include "typeshard/backend/cpu/math.hpp"
#include "typeshard/backend/cpu/row.hpp"

namespace typeshard::detail {

template <>
struct Kernels<Cpu> {
  // out[i] = function(in[i]...). The result is dense, and `loops` has the operands' strides.
  template <class Function, class Shape, Element Out, Element... In>
    requires std::convertible_to<Shape, Loops<sizeof...(In)>>
  static void map(Queue& /*queue*/, const Function& function, const Shape& loops, Out* out, Input<In>... in) {
    if constexpr (cpu::is_host_pass) {
      using Map = cpu::Map<Function, std::index_sequence_for<In...>, Out, In...>;
      const Map map{function, out, {&in...}};
      cpu::map_rows<sizeof...(In)>(loops, Map::best(), &map);
    }
  }

  // out[i] = function(global index, in[i]...). In `positions`, buffer 0 is the whole tensor and buffer 1 our piece.
  // A thread calls its own copy of the functor on rising indices, so the copy may keep what neighbours share.
  template <class Function, Element Out, Element... In>
  static void map_indexed(Queue& /*queue*/, const Function& function, const Copy& positions, Out* out,
                          const In*... in) {
    cpu::in_parallel(positions.size(), cpu::least_share / scalar_cost, [&](Index begin, Index end) {
      Function own = function;
      for_each_run(positions, begin, end, [&](Index global, Index local, Index count) {
        for (Index i = 0; i < count; ++i) {
          out[local + i] = convert<Out>(own(global + i, static_cast<Wide<In>>(in[local + i])...));
        }
      });
    });
  }

  // function(i, data...) for each i under `count`, in any order.
  template <class Function, class... Pointers>
  static void for_each(Queue& /*queue*/, const Function& function, Index count, Pointers... data) {
    if constexpr (cpu::is_host_pass) {
      cpu::in_parallel(count, cpu::least_share / scalar_cost, [&](Index begin, Index end) {
        const Function own = function;
        for (Index i = begin; i < end; ++i) own(i, data...);
      });
    }
  }

  // function(row, data...) for each row, where `row` can reduce and map it.
  template <class Function, class... Pointers>
  static void for_each_row(Queue& queue, const Function& function, Index rows, Index length, Pointers... data) {
    if constexpr (cpu::is_host_pass) {
      cpu::in_parallel(rows, ceil_div(cpu::least_share, max(length, 1)), [&](Index begin, Index end) {
        cpu::dispatch_on<cpu::EachRow<Function, Pointers...>>(cpu::isa_for_sums(queue), &function, begin, end, length,
                                                              data...);
      });
    }
  }

  // Reduces x [outer, length, inner] along its middle, and divides by `divisor`.
  template <Reduction Op, Element T>
  static void reduce(Queue& queue, const Span& span, T* out, const T* x, Wide<T> divisor) {
    cpu::reduce<Op>(cpu::isa_for_sums(queue), span.outer, span.length, span.inner, out, x, divisor);
  }

  // What a kernel calls `raise` on.
  static DeviceAssert arm(Queue& /*queue*/, const DeviceAssert& check) { return check; }

  static constexpr bool takes_narrow_bias = false;
  // If not, the backward pass multiplies fp32 copies of 16-bit operands, and so compiles one GEMM instead of three.
  static constexpr bool has_half_backward_gemm = false;

  template <Transpose B, Element X, Element W>
  static Index gemm_workspace_bytes(const Product<X, W>& p) {
    return cpu::gemm_scratch_bytes<left<B>, right<B>>(problem<B>(p));
  }

  template <Transpose B, Element X, Element W>
  static void gemm(Queue& /*queue*/, const Product<X, W>& p, std::byte* workspace) {
    cpu::gemm<left<B>, right<B>>(problem<B>(p), workspace);
  }

 private:
  // A scalar step, such as a random number, takes about as long as streaming this many elements.
  static constexpr Index scalar_cost = 16;

  template <Transpose B>
  static constexpr cpu::Order left = B == Transpose::tn ? cpu::Order::k_first : cpu::Order::k_last;
  template <Transpose B>
  static constexpr cpu::Order right = B == Transpose::nt ? cpu::Order::k_last : cpu::Order::k_first;

  template <Transpose B, Element X, Element W>
  static cpu::Gemm<X, W> problem(const Product<X, W>& p) {
    const Index lda = B == Transpose::tn ? p.m : p.k;
    const Index ldb = B == Transpose::nt ? p.k : p.n;
    return {p.m, p.n, p.k, p.a, lda, p.b, ldb, p.bias, p.c, p.n, p.accumulate, p.rounds_a};
  }
};

}  // namespace typeshard::detail
