// Kernels that make each element of the result from the matching elements of their operands.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#include "typeshard/backend/cpu/fold.hpp"
#include "typeshard/backend/cpu/math.hpp"
#include "typeshard/backend/cpu/shares.hpp"
#include "typeshard/core/device.hpp"
#include "typeshard/core/kernel_arguments.hpp"

namespace typeshard::detail::cpu {

template <Unary Op>
struct UnaryFunction {
  template <Vector V>
  TYPESHARD_INLINE static V apply(const V& x) {
    if constexpr (Op == Unary::negate) return same_bits<V>(-wrapping(x));
    if constexpr (Op == Unary::relu) return x < 0 ? V{} : x;
    // Subtracting from 0 turns -0 into 0.
    if constexpr (Op == Unary::abs) return x <= 0 ? same_bits<V>(0 - wrapping(x)) : x;
    if constexpr (Op == Unary::silu) return vsilu(x);
    if constexpr (Op == Unary::gelu) return vgelu(x);
    if constexpr (Op == Unary::gelu_tanh) return vgelu_tanh(x);
    if constexpr (Op == Unary::exp) return vexp(x);
    if constexpr (Op == Unary::log) return vlog(x);
    if constexpr (Op == Unary::sqrt) return vsqrt(x);
    if constexpr (Op == Unary::tanh) return vtanh(x);
    if constexpr (Op == Unary::sigmoid) return vsigmoid(x);
  }
};

template <Binary Op>
struct BinaryFunction {
  template <Vector V>
  TYPESHARD_INLINE static auto apply(const V& a, const V& b) {
    using Flags = Vec<std::int32_t, lanes<V>>;
    if constexpr (Op == Binary::add) return same_bits<V>(wrapping(a) + wrapping(b));
    if constexpr (Op == Binary::subtract) return same_bits<V>(wrapping(a) - wrapping(b));
    if constexpr (Op == Binary::multiply) return same_bits<V>(wrapping(a) * wrapping(b));
    if constexpr (Op == Binary::divide) return a / b;
    if constexpr (Op == Binary::less) return -__builtin_convertvector(a < b, Flags);
    if constexpr (Op == Binary::less_equal) return -__builtin_convertvector(a <= b, Flags);
    if constexpr (Op == Binary::greater) return -__builtin_convertvector(a > b, Flags);
    if constexpr (Op == Binary::greater_equal) return -__builtin_convertvector(a >= b, Flags);
    if constexpr (Op == Binary::equal) return -__builtin_convertvector(a == b, Flags);
    if constexpr (Op == Binary::not_equal) return -__builtin_convertvector(a != b, Flags);
  }
};

struct Select {
  template <Vector C, Vector V>
  TYPESHARD_INLINE static V apply(const C& condition, const V& a, const V& b) {
    using Flags = Vec<std::conditional_t<sizeof(Lane<V>) == 8, std::int64_t, std::int32_t>, lanes<V>>;
    return __builtin_convertvector(condition != 0, Flags) != 0 ? a : b;
  }
};

struct Unchanged {
  template <Vector V>
  TYPESHARD_INLINE static V apply(const V& x) {
    return x;
  }
};

template <int W, Element T>
TYPESHARD_INLINE Vec<Wide<T>, W> fetch(const Input<T>& input, Index at, Index left) {
  if (input.data == nullptr) return broadcast<W>(input.value);
  return load_next<W>(input.data + at, left);
}

template <class Function>
struct Map {
  template <int Bytes, Element Out, Element... In>
  TYPESHARD_INLINE static void run(Index count, Out* out, Input<In>... in) {
    constexpr int w = width<Bytes, Out, In...>;
    for (Index i = 0; i < count; i += w)
      store_next<w>(out + i, count - i, Function::apply(fetch<w>(in, i, count - i)...));
  }
};

// One row of an operand: along it, the operand is either dense or one value.
template <Element T>
Input<T> row_of(const Input<T>& input, Index offset, bool is_dense) {
  if (input.data == nullptr) return input;
  return is_dense ? Input<T>{input.data + offset} : Input<T>{nullptr, input.data[offset]};
}

// Calls visit(length, out, inputs...) on each row, or on its parts. The result is dense, and `loops` has the operands'
// strides.
template <int N, std::size_t... K, class Visit, Element Out, Element... In>
void for_each_row(const Loops<N>& loops, std::index_sequence<K...> /*operands*/, Visit visit, Out* out,
                  Input<In>... in) {
  in_parallel(loops.size(), least_share, [&](Index begin, Index end) {
    const int outer = loops.dims > 0 ? loops.dims - 1 : 0;
    const Index length = loops.dims > 0 ? loops.count[outer] : 1;
    const Index first = begin < length ? 0 : begin / length;
    const auto& steps = loops.stride[outer];
    Cursor<N> at(loops, outer, first);
    for (Index skip = begin - first * length; begin < end; skip = 0, at.next()) {
      const Index count = min(length - skip, end - begin);
      visit(count, out + begin, row_of(in, at[K] + skip * steps[K], steps[K] != 0)...);
      begin += count;
    }
  });
}

template <class Function, Element Out, Element... In>
void map_dense(Index count, Out* out, const In*... in) {
  if (count <= least_share) return dispatch<Map<Function>>(count, out, Input<In>{in}...);
  in_parallel(count, least_share, [=](Index begin, Index end) {
    dispatch<Map<Function>>(end - begin, out + begin, Input<In>{in + begin}...);
  });
}

template <class Function, int N, Element Out, Element... In>
void map_rows(const Loops<N>& loops, Out* out, Input<In>... in) {
  const auto visit = [](Index length, Out* row, Input<In>... rows) { dispatch<Map<Function>>(length, row, rows...); };
  for_each_row(loops, std::index_sequence_for<In...>{}, visit, out, in...);
}

// Truncates towards zero, and wraps the one quotient that does not fit.
template <Integer T>
void divide_integers(const Loops<2>& loops, T* out, Input<T> a, Input<T> b, const Guard& guard) {
  const auto visit = [&guard](Index length, T* row, Input<T> top, Input<T> bottom) {
    for (Index i = 0; i < length; ++i) {
      const T numerator = top.data == nullptr ? top.value : top.data[i];
      const T divisor = bottom.data == nullptr ? bottom.value : bottom.data[i];
      if (divisor == 0) {
        guard.raise(guard, 0);
      } else {
        const bool overflows = std::is_signed_v<T> && numerator == lowest<T> && divisor == static_cast<T>(-1);
        row[i] = overflows ? numerator : numerator / divisor;
      }
    }
  };
  for_each_row(loops, std::make_index_sequence<2>{}, visit, out, a, b);
}

struct ElementwiseKernels {
  template <Unary Op, Element T>
  static void unary(Queue& /*queue*/, Index count, T* out, const T* x) {
    map_dense<UnaryFunction<Op>>(count, out, x);
  }

  // Optional for a device: the same as `binary` for dense operands, without the cost of setting up loops.
  template <Binary Op, Floating T>
  static void binary_dense(Index count, T* out, const T* a, const T* b) {
    map_dense<BinaryFunction<Op>>(count, out, a, b);
  }

  template <Binary Op, Element Out, Element T>
  static void binary(Queue& /*queue*/, const Loops<2>& loops, Out* out, Input<T> a, Input<T> b,
                     [[maybe_unused]] const Guard& guard) {
    if constexpr (Op == Binary::divide && Integer<T>) {
      divide_integers(loops, out, a, b, guard);
    } else {
      map_rows<BinaryFunction<Op>>(loops, out, a, b);
    }
  }

  template <Integer C, Element T>
  static void select(Queue& /*queue*/, const Loops<3>& loops, T* out, Input<C> condition, Input<T> a, Input<T> b) {
    map_rows<Select>(loops, out, condition, a, b);
  }

  template <Element To, Element From>
  static void cast(Queue& /*queue*/, Index count, To* out, const From* x) {
    if constexpr (std::same_as<Wide<To>, Wide<From>>) {
      map_dense<Unchanged>(count, out, x);
    } else {
      share_rows(count, 1, [=](Index i) { out[i] = convert<To>(x[i]); });
    }
  }
};

}  // namespace typeshard::detail::cpu
