// Moves a strided box of elements between a file and a device through host buffers of bounded size.
#pragma once

#include <cstddef>
#include <cstring>
#include <functional>
#include <vector>

#include "typeshard/core/element.hpp"
#include "typeshard/core/loops.hpp"

namespace typeshard::detail {

inline constexpr Index staging_bytes = Index{2} << 20;

template <Floating T>
void widen_block(const std::byte* from, Index count, double* to) {
  for (Index i = 0; i < count; ++i) {
    T value;
    std::memcpy(static_cast<void*>(&value), from + to_size(i) * sizeof value, sizeof value);
    to[i] = convert<double>(value);
  }
}

template <Floating T>
void narrow_block(const double* from, Index count, std::byte* to) {
  for (Index i = 0; i < count; ++i) {
    const T value = convert<T>(from[i]);
    std::memcpy(to + to_size(i) * sizeof value, &value, sizeof value);
  }
}

// `source` and `target` are the same type, or both floating.
inline void convert_elements(DType source, const std::byte* from, DType target, std::byte* to, Index count) {
  if (source == target) {
    std::memcpy(to, from, to_size(count * size_of(source)));
    return;
  }
  constexpr decltype(&widen_block<float>) widen[] = {widen_block<float>, widen_block<double>, widen_block<bf16>,
                                                     widen_block<f16>};
  constexpr decltype(&narrow_block<float>) narrow[] = {narrow_block<float>, narrow_block<double>, narrow_block<bf16>,
                                                       narrow_block<f16>};
  constexpr Index block = 512;
  double wide[block];
  for (Index at = 0; at < count; at += block) {
    widen[static_cast<int>(source)](from + at * size_of(source), min(block, count - at), wide);
    narrow[static_cast<int>(target)](wide, min(block, count - at), to + at * size_of(target));
  }
}

// A dense array in a file or on a device. `get` and `put` transfer `count` elements, from index `first` on.
struct Source {
  DType dtype;
  Index count;
  std::function<void(Index first, Index count, std::byte* out)> get;
};

struct Target {
  DType dtype;
  std::function<void(Index first, Index count, const std::byte* in)> put;
};

// Whether reading through the gaps between a copy's runs is cheaper than skipping them.
inline bool has_small_gaps(const Copy& copy, Index size) {
  constexpr Index small_gap = 16384;
  const bool is_dense = has_dense_rows(copy);
  const int outer = copy.dims - (is_dense ? 2 : 1);
  return outer >= 0 && (copy.stride[outer][0] - (is_dense ? copy.count[outer + 1] : 1)) * size <= small_gap;
}

// Copies elements [begin, end) of `copy`, whose runs must ascend on both sides. Adjacent runs share one get or put.
inline void stream_elements(const Copy& copy, Index begin, Index end, const Source& source, const Target& target) {
  if (begin >= end) return;
  const Index in_size = size_of(source.dtype);
  const Index out_size = size_of(target.dtype);
  const bool reads_ahead = has_small_gaps(copy, in_size);
  const Index capacity = min(staging_bytes / max(in_size, out_size), source.count);
  std::vector<std::byte> in(to_size(capacity * in_size));
  std::vector<std::byte> out(to_size(capacity * out_size));
  Index in_first = 0;
  Index in_count = 0;
  Index out_first = 0;
  Index out_count = 0;
  const auto flush = [&] {
    if (out_count > 0) target.put(out_first, out_count, out.data());
    out_count = 0;
  };
  for_each_run(copy, begin, end, [&](Index from, Index to, Index left) {
    for (Index count = 0; left > 0; from += count, to += count, left -= count) {
      if (from >= in_first + in_count) {
        in_first = from;
        in_count = min(capacity, reads_ahead ? source.count - from : left);
        source.get(in_first, in_count, in.data());
      }
      if (to != out_first + out_count || out_count == capacity) flush();
      if (out_count == 0) out_first = to;
      count = min(left, min(in_first + in_count - from, capacity - out_count));
      convert_elements(source.dtype, &in[to_size((from - in_first) * in_size)], target.dtype,
                       &out[to_size(out_count * out_size)], count);
      out_count += count;
    }
  });
  flush();
}

}  // namespace typeshard::detail
