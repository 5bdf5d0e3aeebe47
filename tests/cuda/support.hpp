// What the tests of the CUDA back end share.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "support/ranks.hpp"

namespace support {

using R = typeshard::Replicate;
using P = typeshard::Partial<>;
using S0 = typeshard::Shard<0>;
using S1 = typeshard::Shard<1>;
using Floats = std::vector<float>;
using Sides = typeshard::Shape<typeshard::dyn, typeshard::dyn>;

// first, first + 1, ... in row-major order.
template <class... Placements>
auto counting(const auto& mesh, typeshard::Index rows, typeshard::Index columns, float first = 0) {
  return typeshard::tabulate<Placements...>(mesh, Sides{rows, columns}, [=](typeshard::Index i, typeshard::Index j) {
    return first + static_cast<float>(i * columns + j);
  });
}

inline Floats counted(typeshard::Index count, float first = 0, float step = 1) {
  Floats values;
  for (typeshard::Index i = 0; i < count; ++i) values.push_back(first + step * static_cast<float>(i));
  return values;
}

// A Partial value of which this rank's term is `value` throughout.
template <class Op = typeshard::Sum, class T>
auto terms(const Line& mesh, typeshard::Index count, T value) {
  const std::vector<T> own(typeshard::detail::to_size(count), value);
  return typeshard::from_local<typeshard::Partial<Op>>(
      mesh, typeshard::Shape<typeshard::dyn>{count},
      typeshard::View{own.data(), typeshard::LocalShape<typeshard::dyn>{count}});
}

}  // namespace support
