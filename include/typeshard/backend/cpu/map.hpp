// The CPU's map: applies a functor to the matching elements of its operands, a vector at a time.
#pragma once

#include <concepts>
#include <utility>

#include "typeshard/backend/cpu/fold.hpp"
#include "typeshard/backend/cpu/shares.hpp"
#include "typeshard/core/loops.hpp"

namespace typeshard::detail::cpu {

// nvcc's pass for the GPU refuses a functor that is instantiated with vectors, and needs no CPU kernel.
#ifdef __CUDA_ARCH__
inline constexpr bool is_host_pass = false;
#else
inline constexpr bool is_host_pass = true;
#endif

template <int W, Element T>
TYPESHARD_INLINE Vec<Wide<T>, W> fetch(const Input<T>& input, Index at, Index left) {
  if (input.data == nullptr) return broadcast<W>(input.value);
  return load_next<W>(input.data + at, left);
}

// The functor's results, ready to be stored as Out. A scalar functor sees only the first `left` lanes.
template <Element Out, int W, class Function, Vector... V>
TYPESHARD_INLINE Vec<Wide<Out>, W> apply(const Function& function, [[maybe_unused]] Index left, const V&... in) {
  if constexpr (std::derived_from<Function, Vectorized>) {
    return function(in...);
  } else {
    using Result = std::conditional_t<std::same_as<decltype(function(in[0]...)), Wide<Out>>, Wide<Out>, Out>;
    Wide<Out> results[W] = {};
    // Compilers vectorise the first loop, whose length they know.
    // NOLINTBEGIN(bugprone-signed-char-misuse): int8_t is a number.
    if (left >= W) {
      for (int i = 0; i < W; ++i) results[i] = convert<Result>(function(in[i]...));
    } else {
      for (Index i = 0; i < left; ++i) results[i] = convert<Result>(function(in[i]...));
    }
    // NOLINTEND(bugprone-signed-char-misuse)
    return load<W>(results);
  }
}

template <int Bytes, class Function, Element Out, Element... In>
TYPESHARD_INLINE void map_run(const Function& function, Index count, Out* out, Input<In>... in) {
  if constexpr (std::same_as<Function, Identity> && (std::same_as<Out, In> && ...)) {
    if (((in.data != nullptr) && ...) && count > 0)
      return static_cast<void>(__builtin_memcpy(out, in.data..., to_size(count) * sizeof(Out)));
  }
  constexpr int w = width<Bytes, Out, In...>;
  for (Index i = 0; i < count; i += w) {
    store_next<w>(out + i, count - i, apply<Out, w>(function, count - i, fetch<w>(in, i, count - i)...));
  }
}

// Maps `count` results from number `first` on. Operand k starts at `offsets[k]`, and moves by `steps[k]`: 1 or 0.
using MapRun = void (*)(const void* map, Index first, Index count, const Index* offsets, const Index* steps);

template <class Function, class Positions, Element Out, Element... In>
struct Map;
template <class Function, std::size_t... K, Element Out, Element... In>
struct Map<Function, std::index_sequence<K...>, Out, In...> {
  Function function;
  Out* out;
  const void* inputs[sizeof...(In)];

  template <int Bytes>
  TYPESHARD_INLINE static void run(const void* erased, Index first, Index count, const Index* offsets,
                                   const Index* steps) {
    const Map map = *static_cast<const Map*>(erased);
    map_run<Bytes>(map.function, count, map.out + first,
                   along(*static_cast<const Input<In>*>(map.inputs[K]), offsets[K], steps[K])...);
  }

  // For complex numbers, which have no vectors. It is compiled for the base instruction set alone: with FMA, compilers
  // round a product differently in the body of a loop and in its tail, and so at the edge of a piece.
  static void run_scalars(const void* erased, Index first, Index count, const Index* offsets, const Index* steps) {
    const Map map = *static_cast<const Map*>(erased);
    [&](const Input<In>... in) {
      for (Index i = 0; i < count; ++i) {
        map.out[first + i] =
            convert<Out>(map.function((in.data != nullptr ? static_cast<Wide<In>>(in.data[i]) : in.value)...));
      }
    }(along(*static_cast<const Input<In>*>(map.inputs[K]), offsets[K], steps[K])...);
  }

  static MapRun best() {
    if constexpr (AnyComplex<Out> || (AnyComplex<In> || ...)) {
      return run_scalars;
    } else {
      return best_kernel<Map, const void*, Index, Index, const Index*, const Index*>();
    }
  }

  template <Element T>
  TYPESHARD_INLINE static Input<T> along(const Input<T>& input, Index offset, Index step) {
    if (input.data == nullptr) return input;
    return step != 0 ? Input<T>{input.data + offset} : Input<T>{nullptr, input.data[offset]};
  }
};

// Shares the rows of a dense result among the rank's threads. It is compiled once for all functors.
template <int N>
[[gnu::noinline]] void map_rows(const Loops<N>& loops, MapRun run, const void* map) {
  if (loops.dims == 1 && loops.count[0] <= least_share) {
    if (loops.count[0] > 0) run(map, 0, loops.count[0], loops.offset, loops.stride[0]);
    return;
  }
  in_parallel(loops.size(), least_share, [&](Index begin, Index end) {
    const int outer = loops.dims > 0 ? loops.dims - 1 : 0;
    const Index length = loops.dims > 0 ? loops.count[outer] : 1;
    const Index first = begin < length ? 0 : begin / length;
    Cursor<N> at(loops, outer, first);
    for (Index skip = begin - first * length; begin < end; skip = 0, at.next()) {
      Index offsets[to_size(N)];
      for (int k = 0; k < N; ++k) offsets[k] = at[k] + skip * loops.stride[outer][k];
      const Index count = min(length - skip, end - begin);
      run(map, begin, count, offsets, loops.stride[outer]);
      begin += count;
    }
  });
}

template <int N>
void map_rows(const DenseLoop& loop, MapRun run, const void* map) {
  static constexpr Loops<N> unit = DenseLoop{1};
  if (loop.count <= least_share) return run(map, 0, loop.count, unit.offset, unit.stride[0]);
  const Loops<N> loops = loop;
  map_rows(loops, run, map);
}

}  // namespace typeshard::detail::cpu
