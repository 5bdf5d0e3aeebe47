// The plain values that every device's primitives take. None says anything about sharding.
#pragma once

#include <cstdint>

#include "typeshard/core/device.hpp"
#include "typeshard/core/element.hpp"
#include "typeshard/core/error.hpp"

// Marks a function that runs inside kernels, on any device. The CPU must inline it to give it an instruction set.
#define TYPESHARD_KERNEL [[gnu::always_inline]] TYPESHARD_HOST_DEVICE inline
// The same for a lambda inside such a function.
#define TYPESHARD_KERNEL_LAMBDA __attribute__((always_inline))

namespace typeshard {

/// How a GEMM's two operands are stored, as in BLAS: `nn` is a [m, k] by b [k, n], `nt` has b [n, k], and `tn` has
/// a [k, m].
enum class Transpose : std::uint8_t { nt, nn, tn };

namespace detail {

// An operand of a map: memory, or, where `data` is null, one value at full precision.
template <Element T>
struct Input {
  const T* data = nullptr;
  Wide<T> value{};
};

template <Element T>
TYPESHARD_KERNEL Input<T> input_of(const T* data) {
  return Input<T>{data};
}
template <Element T>
TYPESHARD_KERNEL Input<T> input_of(const Input<T>& input) {
  return input;
}

// How a kernel reports a bad value. A GPU keeps a copy, and throws when the host next waits for it.
struct DeviceAssert {
  void (*report)(const DeviceAssert& failed, Index value);
  int rank;
  CallSite site;
  // Ids lie in [0, limit).
  Index limit = 0;

  void raise(Index value) const { report(*this, value); }
};

// c [m, n] = a [m, k] times b, plus bias [n] if it is not null. All are dense.
template <Element X, class W>
struct Product {
  Index m, n, k;
  const X* a;
  const W* b;
  const Wide<X>* bias;
  X* c;
  // Takes the place of `bias` if that was given in 16 bits, on a device whose kernels have `takes_narrow_bias`.
  const X* narrow_bias = nullptr;
  // Adds to c instead. Only without a bias, and where all three are float or all are double.
  bool accumulate = false;
  // Allows a float a to be rounded to bf16, if b is bf16.
  bool rounds_a = false;
};

// A dense array seen as [outer, length, inner] about some of its dimensions.
struct Span {
  Index outer, length, inner;
};

}  // namespace detail
}  // namespace typeshard
