// Describes a tensor as a safetensors or GGUF file holds it.
#pragma once

#include <algorithm>
#include <bit>
#include <functional>
#include <map>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "typeshard/core/element.hpp"
#include "typeshard/core/index.hpp"
#include "typeshard/io/file.hpp"

namespace typeshard::detail {

static_assert(std::endian::native == std::endian::little, "typeshard: tensor files need a little-endian host");

inline constexpr std::size_t max_stored_dims = 64;

struct StoredType {
  std::string_view name;
  // `bits` hold `block` consecutive elements.
  Index bits = 0;
  Index block = 1;

  Index bytes_of(Index count) const { return count / block / 8 * bits + count / block % 8 * bits / 8; }
};

// Up to C64, in the order of DType.
inline constexpr StoredType stored_types[] = {
    {"F32", 32},    {"F64", 64},        {"BF16", 16},       {"F16", 16},    {"I32", 32},    {"I64", 64},
    {"U32", 32},    {"U64", 64},        {"I8", 8},          {"I16", 16},    {"U8", 8},      {"U16", 16},
    {"BOOL", 8},    {"C64", 64},        {"F4", 4},          {"F6_E2M3", 6}, {"F6_E3M2", 6}, {"F8_E4M3", 8},
    {"F8_E5M2", 8}, {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8}, {"F8_E8M0", 8}};

// The format has none for a complex<double>, which a checkpoint holds as a last dimension of two doubles.
constexpr StoredType stored_type_of(DType type) {
  return stored_types[static_cast<int>(type == DType::c128 ? DType::f64 : type)];
}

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

[[noreturn]] inline void throw_shape_error(const StoredTensor& tensor, std::span<const Index> expected) {
  throw_tensor_error(tensor.file, tensor.name,
                     "has shape " + list_text(tensor.shape) + "; expected " + list_text(expected));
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

inline std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), std::size_t{0});
  for (const char letter : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j < row.size(); ++j) {
      const std::size_t best = std::min({row[j] + 1, row[j - 1] + 1, diagonal + (letter == b[j - 1] ? 0U : 1U)});
      diagonal = std::exchange(row[j], best);
    }
  }
  return row.back();
}

// `file` names the tensors' origin in the error, which lists the three nearest names.
inline const StoredTensor& find_tensor(const StoredTensors& tensors, const std::string& file, std::string_view wanted) {
  if (const auto found = tensors.find(wanted); found != tensors.end()) return found->second;
  constexpr std::size_t compared = 160;
  std::vector<std::pair<std::size_t, std::string_view>> ranked;
  for (const auto& named : tensors) {
    const std::string_view name = named.first;
    // Checkpoints of one model often differ only by a prefix such as "transformer.".
    const bool prefixed = name.ends_with(wanted) || wanted.ends_with(name);
    ranked.emplace_back(prefixed ? 0 : edit_distance(wanted.substr(0, compared), name.substr(0, compared)), name);
  }
  std::ranges::sort(ranked);
  std::string nearest;
  for (std::size_t i = 0; i < 3 && i < ranked.size(); ++i)
    append(nearest, {i > 0 ? ", " : "", in_quotes(ranked[i].second)});
  throw_tensor_error(file, wanted,
                     "is missing; " + (nearest.empty() ? "there are none" : "the nearest are " + nearest));
}

}  // namespace typeshard::detail
