// Checks that memory which another library describes by strides is dense and row-major, as every piece is.
#pragma once

#include <string>

#include "typeshard/core/error.hpp"
#include "typeshard/layout/describe.hpp"

namespace typeshard::detail {

inline constexpr const char* not_row_major =
    "the data is not contiguous and row-major; pass the mdspan itself to borrow, or make a contiguous copy";

// The stride of a dimension of extent 1, or of an empty tensor, may be anything.
constexpr bool is_row_major(const Index* extents, const Index* strides, int dims) {
  if (product(extents, 0, dims) == 0) return true;
  for (int d = 0; d < dims; ++d) {
    if (extents[d] != 1 && strides[d] != product(extents, d + 1, dims)) return false;
  }
  return true;
}

// extents [3, 4], strides [1, 3]
TYPESHARD_COLD inline std::string describe_strides(const Index* extents, const Index* strides, int dims) {
  std::string out = join({"extents ", describe_extents(extents, dims), ", strides ["});
  for (int d = 0; d < dims; ++d) append(out, {d > 0 ? ", " : "", strides[d]});
  return out + "]";
}

}  // namespace typeshard::detail
