// Kernels that make each element of the result from the matching elements of their operands.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "typeshard/core/kernel_arguments.hpp"
#include "typeshard/cuda/fold.hpp"
#include "typeshard/cuda/queue.hpp"

namespace typeshard::detail::gpu {

template <std::floating_point V>
__device__ __forceinline__ V sigmoid_of(V x) {
  const V small = std::exp(-std::fabs(x));
  return (x < 0 ? small : V{1}) / (1 + small);
}

// The NaN of -infinity * 0 becomes the limit.
template <std::floating_point V>
__device__ __forceinline__ V times_gate(V x, V gate) {
  return gate == 0 ? -V{0} : x * gate;
}

template <Unary Op>
struct UnaryFunction {
  template <Element V>
  __device__ __forceinline__ V operator()(V x) const {
    if constexpr (Op == Unary::negate) {
      return static_cast<V>(-wrapping(x));
    } else if constexpr (Op == Unary::relu) {
      return Fold<Reduction::max>{}(V{}, x);
    } else if constexpr (Op == Unary::silu) {
      return times_gate(x, sigmoid_of(x));
    } else if constexpr (Op == Unary::gelu) {
      return times_gate(x, std::erfc(x * static_cast<V>(-0.7071067811865476)) / 2);
    } else if constexpr (Op == Unary::gelu_tanh) {
      const V cubic = static_cast<V>(1.5957691216057308) * x * (1 + static_cast<V>(0.044715) * x * x);
      return times_gate(x, sigmoid_of(cubic));
    } else if constexpr (Op == Unary::exp) {
      return std::exp(x);
    } else if constexpr (Op == Unary::log) {
      return std::log(x);
    } else if constexpr (Op == Unary::sqrt) {
      return std::sqrt(x);
    } else if constexpr (Op == Unary::tanh) {
      return std::tanh(x);
    } else {
      static_assert(Op == Unary::sigmoid);
      return sigmoid_of(x);
    }
  }
};

template <Binary Op>
struct BinaryFunction {
  template <Element V>
  __device__ __forceinline__ auto operator()(V a, V b) const {
    if constexpr (Op == Binary::add) return static_cast<V>(wrapping(a) + wrapping(b));
    if constexpr (Op == Binary::subtract) return static_cast<V>(wrapping(a) - wrapping(b));
    if constexpr (Op == Binary::multiply) return static_cast<V>(wrapping(a) * wrapping(b));
    if constexpr (Op == Binary::divide) return a / b;
    if constexpr (Op == Binary::less) return std::int32_t{a < b};
    if constexpr (Op == Binary::less_equal) return std::int32_t{a <= b};
    if constexpr (Op == Binary::greater) return std::int32_t{a > b};
    if constexpr (Op == Binary::greater_equal) return std::int32_t{a >= b};
    if constexpr (Op == Binary::equal) return std::int32_t{a == b};
    if constexpr (Op == Binary::not_equal) return std::int32_t{a != b};
  }
};

// Truncates towards zero, and wraps the one quotient that does not fit.
struct DivideIntegers {
  Alarm alarm;

  template <Integer V>
  __device__ V operator()(V numerator, V divisor) const {
    if (divisor == 0) {
      alarm.raise(0);
      return 0;
    }
    if constexpr (std::is_signed_v<V>) {
      if (divisor == -1) return static_cast<V>(-wrapping(numerator));
    }
    return numerator / divisor;
  }
};

struct Select {
  template <Integer C, Element V>
  __device__ __forceinline__ V operator()(C condition, V a, V b) const {
    return condition != 0 ? a : b;
  }
};

struct Unchanged {
  template <Element V>
  __device__ __forceinline__ V operator()(V x) const {
    return x;
  }
};

struct GatedSilu {
  template <std::floating_point V>
  __device__ __forceinline__ V operator()(V gate, V up) const {
    return times_gate(gate, sigmoid_of(gate)) * up;
  }
};

// Lanes past the end hold 1, by which it is safe to divide.
template <int W, Element T>
__device__ __forceinline__ Pack<Wide<T>, W> fetch(const Input<T>& input, Index at, Index stride, Index left) {
  if (input.data != nullptr && stride == 1) return load<W>(input.data + at, left, 1);
  const Wide<T> first = input.data != nullptr ? widen(input.data[at]) : input.value;
  Pack<Wide<T>, W> pack;
  TYPESHARD_EACH_LANE
  for (int i = 0; i < W; ++i) {
    pack.at[i] = input.data == nullptr || stride == 0 || i >= left ? first : widen(input.data[at + i * stride]);
  }
  return pack;
}

template <int W, class Function, Element Out, class... V>
__device__ __forceinline__ void store_mapped(const Function& function, Out* out, Index left, const Pack<V, W>&... in) {
  Pack<decltype(function(in.at[0]...)), W> results;
  TYPESHARD_EACH_LANE
  for (int i = 0; i < W; ++i) results.at[i] = function(in.at[i]...);
  store(out, left, results);
}

template <std::size_t... K, class Function, int N, Element Out, Element... In>
__device__ __forceinline__ void map_packs(std::index_sequence<K...> /*operands*/, const Function& function,
                                          const Loops<N>& loops, const Packs& packs, Out* out, const Input<In>&... in) {
  constexpr int w = lanes_for<Out, In...>;
  const auto& strides = loops.stride[packs.outer_dims];
  for (Index pack = first_item(); pack < packs.count; pack += item_step()) {
    const Index row = packs.row_of(pack);
    const Index first = (pack - row * packs.per_row) * w;
    const Index left = packs.length - first;
    const Offsets<N> offsets = locate(loops, packs.outer_dims, row);
    store_mapped<w>(function, out + row * packs.length + first, left,
                    fetch<w>(in, offsets.at[K] + first * strides[K], strides[K], left)...);
  }
}

template <class Function, int N, Element Out, Element... In>
__global__ void map_kernel(Function function, const __grid_constant__ Loops<N> loops, Packs packs, Out* out,
                           Input<In>... in) {
  map_packs(std::index_sequence_for<In...>{}, function, loops, packs, out, in...);
}

// The result is dense, and `loops` has the operands' strides.
template <class Function, int N, Element Out, Element... In>
void map(Queue& queue, Function function, const Loops<N>& loops, Out* out, Input<In>... in) {
  const Packs packs = packs_of(loops, lanes_for<Out, In...>);
  run_items(stream_of(queue), map_kernel<Function, N, Out, In...>, packs.count, function, loops, packs, out, in...);
}

inline Loops<1> one_run(Index count) {
  Loops<1> loops;
  loops.nest(count, {1});
  return loops;
}

// Dense rows of two operands, each with its own distance from one row to the next.
inline Loops<2> rows_of(Index rows, Index length, Index first_stride, Index second_stride) {
  Loops<2> loops;
  loops.nest(rows, {first_stride, second_stride});
  loops.nest(length, {1, 1});
  return loops;
}

struct ElementwiseKernels {
  template <Unary Op, Element T>
  static void unary(Queue& queue, Index count, T* out, const T* x) {
    map(queue, UnaryFunction<Op>{}, one_run(count), out, Input<T>{x});
  }

  template <Binary Op, Element Out, Element T>
  static void binary(Queue& queue, const Loops<2>& loops, Out* out, Input<T> a, Input<T> b,
                     [[maybe_unused]] const Guard& guard) {
    if constexpr (Op == Binary::divide && Integer<T>) {
      // The host can see a scalar, so it need not wait to refuse one.
      if (b.data == nullptr && b.value == 0 && loops.size() > 0) guard.raise(guard, 0);
      map(queue, DivideIntegers{device_of(queue).arm(guard)}, loops, out, a, b);
    } else {
      map(queue, BinaryFunction<Op>{}, loops, out, a, b);
    }
  }

  template <Integer C, Element T>
  static void select(Queue& queue, const Loops<3>& loops, T* out, Input<C> condition, Input<T> a, Input<T> b) {
    map(queue, Select{}, loops, out, condition, a, b);
  }

  template <Element To, Element From>
  static void cast(Queue& queue, Index count, To* out, const From* x) {
    map(queue, Unchanged{}, one_run(count), out, Input<From>{x});
  }

  // x is [rows, 2, length].
  template <Floating T>
  static void swiglu(Queue& queue, Index rows, Index length, T* out, const T* x) {
    if (rows == 0 || length == 0) return;
    const Loops<2> loops = rows_of(rows, length, 2 * length, 2 * length);
    map(queue, GatedSilu{}, loops, out, Input<T>{x}, Input<T>{x + length});
  }
};

}  // namespace typeshard::detail::gpu
