// The two halves of a reduction that is done within hosts and then across them.
#pragma once

#include <cstddef>

#include "typeshard/backend/cpu/fold.hpp"
#include "typeshard/comm/mpi/shared_memory.hpp"
#include "typeshard/comm/transport.hpp"

namespace typeshard::detail::mpi {

template <Floating To, Floating From>
struct SumAs {
  template <int Bytes>
  TYPESHARD_INLINE static void run(To* result, const std::byte* const* terms, int parts, Index first, Index count) {
    constexpr int w = cpu::width<Bytes, float>;
    for (Index i = 0; i < count; i += w) {
      auto total = cpu::load_next<w>(reinterpret_cast<const From*>(terms[0]) + first + i, count - i);
      for (int part = 1; part < parts; ++part) {
        total += cpu::load_next<w>(reinterpret_cast<const From*>(terms[part]) + first + i, count - i);
      }
      cpu::store_next<w>(result + i, count - i, total);
    }
  }

  // A `Combine` that also takes a single term.
  static void combine(std::byte* result, const std::byte* const* terms, int parts, Index first, Index count) {
    cpu::dispatch<SumAs>(reinterpret_cast<To*>(result), terms, parts, first, count);
  }
};

struct Folds {
  Fold within;
  Combine across;
};

// A crew's sum of 16-bit terms travels as fp32, so that the total is rounded once. Single terms travel as they are.
inline Folds folds_of(const Call& call, const NodeGroups& crews) {
  const Layout& from = call.transfer->from;
  const Index size = call.transfer->element_size;
  if (size != 2 || reduction_of(from) != Reduction::sum || crews.largest == 1) {
    return {{crews.local.size() > 1 ? call.combine : nullptr, size}, call.combine};
  }
  if (from.dtype == DType::bf16) return {{SumAs<float, bf16>::combine, 4}, SumAs<bf16, float>::combine};
  return {{SumAs<float, f16>::combine, 4}, SumAs<f16, float>::combine};
}

}  // namespace typeshard::detail::mpi
