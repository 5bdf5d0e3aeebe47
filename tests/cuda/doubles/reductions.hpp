// NCCL's arithmetic, on terms that have arrived as bytes.
#pragma once

#include <nccl.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <string>
#include <vector>

#include "typeshard/core/element.hpp"

namespace doubles {

// As round a ring: it starts at any member, and rounds to the element type at every step. Like fmax, it drops NaN.
template <class T>
void reduce_as(const std::vector<std::string>& terms, std::size_t start, ncclRedOp_t operation, std::byte* to) {
  for (std::size_t at = 0; at < terms[0].size(); at += sizeof(T)) {
    T total{};
    for (std::size_t step = 0; step < terms.size(); ++step) {
      T term;
      std::memcpy(&term, terms[(start + step) % terms.size()].data() + at, sizeof term);
      if (step == 0) {
        total = term;
      } else if constexpr (std::is_integral_v<T>) {
        using Bits = std::make_unsigned_t<T>;
        const auto sum = static_cast<T>(static_cast<Bits>(total) + static_cast<Bits>(term));
        total = operation == ncclSum ? sum : (operation == ncclMax ? std::max(total, term) : std::min(total, term));
      } else {
        const typeshard::detail::Wide<T> a = total;
        const typeshard::detail::Wide<T> b = term;
        total =
            static_cast<T>(operation == ncclSum ? a + b : (operation == ncclMax ? std::fmax(a, b) : std::fmin(a, b)));
      }
    }
    std::memcpy(to + at, &total, sizeof total);
  }
}

inline auto reducer(ncclDataType_t type, std::size_t start, ncclRedOp_t operation, std::byte* to) {
  constexpr decltype(&reduce_as<float>) by_type[] = {
      reduce_as<std::int32_t>,   reduce_as<std::uint32_t>, reduce_as<std::int64_t>, reduce_as<std::uint64_t>,
      reduce_as<typeshard::f16>, reduce_as<float>,         reduce_as<double>,       reduce_as<typeshard::bf16>};
  return [=, reduce = by_type[type - ncclInt32]](const std::vector<std::string>& terms) {
    reduce(terms, start, operation, to);
  };
}

}  // namespace doubles
