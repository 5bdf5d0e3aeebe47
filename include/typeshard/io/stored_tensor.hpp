// Describes a tensor as a safetensors file holds it.
#pragma once

#include <bit>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "typeshard/core/element.hpp"
#include "typeshard/core/index.hpp"
#include "typeshard/io/file.hpp"

namespace typeshard::detail {

static_assert(std::endian::native == std::endian::little, "typeshard: safetensors files need a little-endian host");

inline constexpr std::size_t max_stored_dims = 64;

struct StoredType {
  std::string_view name;
  Index bits = 0;
};

// The first eight are in the order of DType.
inline constexpr StoredType stored_types[] = {
    {"F32", 32},    {"F64", 64},        {"BF16", 16},       {"F16", 16},    {"I32", 32},    {"I64", 64},
    {"U32", 32},    {"U64", 64},        {"I8", 8},          {"I16", 16},    {"U8", 8},      {"U16", 16},
    {"BOOL", 8},    {"C64", 64},        {"F4", 4},          {"F6_E2M3", 6}, {"F6_E3M2", 6}, {"F8_E4M3", 8},
    {"F8_E5M2", 8}, {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8}, {"F8_E8M0", 8}};

constexpr StoredType stored_type_of(DType type) { return stored_types[static_cast<int>(type)]; }

struct StoredTensor {
  std::string name;
  std::string file;
  StoredType dtype;
  std::vector<Index> shape;
  Index position = 0;  // of its first byte in the file
  Index bytes = 0;
  FileVersion version;
};

using StoredTensors = std::map<std::string, StoredTensor, std::less<>>;

[[noreturn]] inline void throw_tensor_error(const std::string& file, std::string_view name,
                                            const std::string& problem) {
  throw_file_error(file, "tensor " + in_quotes(name) + ' ' + problem);
}

inline std::string list_text(std::span<const Index> values) {
  std::string text = "[";
  for (const Index value : values) text.append(text.size() > 1 ? ", " : "").append(std::to_string(value));
  return text + ']';
}

// Empty if an extent is negative or the product is too large. Zero extents are skipped in the overflow check, since
// strides are products of the other extents.
inline std::optional<Index> checked_element_count(std::span<const Index> shape) {
  Index product = 1;
  bool empty = false;
  for (const Index extent : shape) {
    if (extent < 0 || extent > max_elements / product) return std::nullopt;
    empty = empty || extent == 0;
    product *= max(extent, 1);
  }
  return empty ? 0 : product;
}

}  // namespace typeshard::detail
