// Parses and validates the header of one safetensors file.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "typeshard/core/index.hpp"
#include "typeshard/io/file.hpp"
#include "typeshard/io/json.hpp"
#include "typeshard/io/stored_tensor.hpp"

namespace typeshard::detail {

inline constexpr Index header_length_bytes = 8;

inline std::string read_header_text(const InputFile& file) {
  if (file.size() <= header_length_bytes) {
    throw_file_error(file.path(), "is truncated: its " + std::to_string(file.size()) + " bytes cannot hold a header");
  }
  const std::string start = file.read_text(0, header_length_bytes + 1);
  if (start.back() != '{') {
    file.refuse_lfs_pointer();
    const char* found = start.starts_with("PK\3\4") ? "; it is a zip archive, such as torch.save writes"
                        : start.starts_with("GGUF") ? "; it is a GGUF file"
                                                    : "";
    throw_file_error(file.path(), std::string("is not a safetensors file: expected '{' at byte 8") + found);
  }
  std::uint64_t length = 0;
  file.read(0, header_length_bytes, &length);
  const std::string stated = "its header is said to have " + std::to_string(length) + " bytes, but ";
  if (std::cmp_greater(length, max_json_bytes)) {
    throw_file_error(file.path(), stated + "the limit is " + std::to_string(max_json_bytes));
  }
  const Index rest = file.size() - header_length_bytes;
  if (std::cmp_greater(length, rest)) {
    throw_file_error(file.path(), "is truncated: " + stated + "only " + std::to_string(rest) + " follow");
  }
  return file.read_text(header_length_bytes, static_cast<Index>(length));
}

// The result's position is relative to the start of the data.
inline StoredTensor parse_header_entry(const InputFile& file, const std::string& name, const Json& entry) {
  const auto require = [&](bool holds, const char* key, const std::string& expected) {
    if (holds) return;
    const std::string found = entry.contains(key) ? "has " + describe_json(entry[key]) : "has nothing";
    throw_tensor_error(file.path(), name, found + " for '" + key + "'; expected " + expected);
  };
  const auto sizes = [&](const char* key, std::size_t most, const std::string& expected) {
    require(entry.contains(key) && entry[key].is_array() && entry[key].size() <= most, key, expected);
    std::vector<Index> values;
    for (const Json& value : entry[key]) {
      require(value.is_number_unsigned() && is_index(value), key, expected);
      values.push_back(value.get<Index>());
    }
    return values;
  };

  const bool named = entry.contains("dtype") && entry["dtype"].is_string();
  const std::string type_name = named ? entry["dtype"].get<std::string>() : "";
  const auto* type = std::ranges::find(stored_types, type_name, &StoredType::name);
  require(type != std::end(stored_types), "dtype", "a safetensors type such as F32, BF16 or I64");

  std::vector<Index> shape =
      sizes("shape", max_stored_dims, "a list of at most " + std::to_string(max_stored_dims) + " sizes");
  const Index count = checked_element_count(shape).value_or(-1);
  require(count >= 0, "shape", "a product that does not overflow (at most 2^58)");
  require(count % 8 * type->bits % 8 == 0, "shape", "a whole number of bytes of " + type_name);
  const Index bytes = type->bytes_of(count);

  const std::vector<Index> range = sizes("data_offsets", 2, "[begin, end]");
  require(range.size() == 2 && range[0] <= range[1], "data_offsets", "[begin, end]");
  require(range[1] - range[0] == bytes, "data_offsets",
          "a range of " + std::to_string(bytes) + " bytes, for " + type_name + ' ' + list_text(shape));
  return {name, file.path(), *type, std::move(shape), range[0], bytes, file.version()};
}

inline void check_header_metadata(const InputFile& file, const Json& metadata) {
  const auto is_string = [](const Json& value) { return value.is_string(); };
  if (metadata.is_null() || (metadata.is_object() && std::all_of(metadata.begin(), metadata.end(), is_string))) return;
  throw_file_error(file.path(),
                   "expected '__metadata__' to map strings to strings, but found " + describe_json(metadata));
}

// `tensors`, sorted by position, must cover the data section without gaps or overlaps.
inline void check_data_coverage(const InputFile& file, const std::vector<StoredTensor>& tensors, Index data_bytes) {
  Index covered = 0;
  const StoredTensor* previous = nullptr;
  for (const StoredTensor& tensor : tensors) {
    if (tensor.position != covered) {
      const std::string cause = tensor.position > covered ? "leaves a gap" : "overlaps " + in_quotes(previous->name);
      throw_tensor_error(file.path(), tensor.name,
                         join({cause, ": it starts at byte ", tensor.position, " of the data; expected ", covered}));
    }
    covered += tensor.bytes;
    if (covered > data_bytes) {
      throw_tensor_error(
          file.path(), tensor.name,
          join({"is truncated: it ends at byte ", covered, " of the data, but the file has ", data_bytes}));
    }
    previous = &tensor;
  }
  if (covered < data_bytes) {
    throw_file_error(file.path(), "has " + std::to_string(data_bytes - covered) + " trailing bytes after " +
                                      (previous != nullptr ? "tensor " + in_quotes(previous->name) : "its header") +
                                      "; expected none");
  }
}

inline StoredTensors read_safetensors_header(const std::string& path) {
  const InputFile file(path);
  const std::string text = read_header_text(file);
  const Index data_start = header_length_bytes + static_cast<Index>(text.size());
  const Json header = parse_json(text, path + ": header");

  std::vector<StoredTensor> tensors;
  for (const auto& [name, entry] : header.get_ref<const Json::object_t&>()) {
    if (name == "__metadata__") {
      check_header_metadata(file, entry);
    } else {
      tensors.push_back(parse_header_entry(file, name, entry));
    }
  }
  std::ranges::sort(tensors, {}, [](const StoredTensor& tensor) { return std::pair(tensor.position, tensor.bytes); });
  check_data_coverage(file, tensors, file.size() - data_start);
  StoredTensors by_name;
  for (StoredTensor& tensor : tensors) {
    tensor.position += data_start;
    by_name[tensor.name] = std::move(tensor);
  }
  return by_name;
}

}  // namespace typeshard::detail
