// The reduction of the terms that members of a group have sent us.
#pragma once

#include <cstddef>
#include <cstdint>

#include "typeshard/cuda/fold.hpp"

namespace typeshard::detail::gpu {

// Terms are [parts, count], and are folded in order. 16-bit ones are summed in fp32 and rounded once.
template <Element T>
__global__ void combine_kernel(Reduction reduction, Index parts, Index count, T* out, const T* terms) {
  constexpr int w = lanes_for<T>;
  for (Index i = first_item() * w; i < count; i += item_step() * w) {
    auto total = load<w>(terms + i, count - i);
    for (Index part = 1; part < parts; ++part) {
      const auto term = load<w>(terms + part * count + i, count - i);
      TYPESHARD_EACH_LANE
      for (int lane = 0; lane < w; ++lane) {
        Wide<T>& value = total.at[lane];
        if (reduction == Reduction::sum) value = Add{}(value, term.at[lane]);
        if (reduction == Reduction::max) value = Fold<Reduction::max>{}(value, term.at[lane]);
        if (reduction == Reduction::min) value = Fold<Reduction::min>{}(value, term.at[lane]);
      }
    }
    store(out + i, count - i, total);
  }
}

template <Element T>
void combine_as(cudaStream_t stream, Reduction reduction, Index parts, Index count, std::byte* out,
                const std::byte* terms) {
  run_items(stream, combine_kernel<T>, ceil_div(count, lanes_for<T>), reduction, parts, count,
            reinterpret_cast<T*>(out), reinterpret_cast<const T*>(terms));
}

inline void combine_terms(cudaStream_t stream, DType type, Reduction reduction, Index parts, Index count,
                          std::byte* out, const std::byte* terms) {
  constexpr decltype(&combine_as<float>) by_type[] = {
      combine_as<float>,        combine_as<double>,       combine_as<bf16>,          combine_as<f16>,
      combine_as<std::int32_t>, combine_as<std::int64_t>, combine_as<std::uint32_t>, combine_as<std::uint64_t>};
  by_type[static_cast<int>(type)](stream, reduction, parts, count, out, terms);
}

}  // namespace typeshard::detail::gpu
