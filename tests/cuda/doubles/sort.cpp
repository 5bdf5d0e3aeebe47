// A stable sort by the bits asked for, which checks its buffers and spoils its temporary storage.
#include <algorithm>
#include <cub/device/device_radix_sort.cuh>
#include <numeric>

#include "machine.hpp"

namespace doubles {

cudaError_t sort_pairs(void* room, std::size_t& bytes, const PairSort& sort, cudaStream_t stream) {
  const auto count = static_cast<std::size_t>(sort.count);
  const std::size_t needed = 8 * count + 511;
  if (room == nullptr) {
    bytes = needed;
    return cudaSuccess;
  }
  const Entry entry("cub::DeviceRadixSort::SortPairs");
  require(bytes >= needed, "a sort's temporary storage is too small");
  require(sort.begin_bit >= 0 && sort.begin_bit < sort.end_bit && sort.end_bit <= 32, "a sort has a bad range of bits");
  require(!overlap(sort.keys, 4 * count, sort.sorted_keys, 4 * count) &&
              !overlap(sort.values, 4 * count, sort.sorted_values, 4 * count),
          "a radix sort cannot run in place");
  submit(stream, [=, device = stream_of(stream).device] {
    for (const void* list :
         std::initializer_list<const void*>{sort.keys, sort.sorted_keys, sort.values, sort.sorted_values}) {
      require_memory(list, 4 * count, device);
    }
    require_memory(room, needed, device);
    std::memset(room, 0xff, needed);
    const auto key = [&](std::size_t i) {
      return sort.keys[i] << (32 - sort.end_bit) >> (32 - sort.end_bit + sort.begin_bit);
    };
    std::vector<std::size_t> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::sort(order.begin(), order.end(),
              [&](std::size_t a, std::size_t b) { return key(a) != key(b) ? key(a) < key(b) : a < b; });
    for (std::size_t i = 0; i < count; ++i) {
      sort.sorted_keys[i] = sort.keys[order[i]];
      sort.sorted_values[i] = sort.values[order[i]];
    }
  });
  return cudaSuccess;
}

}  // namespace doubles
