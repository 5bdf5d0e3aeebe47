// Writes whole tensors from host memory to one safetensors file.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "typeshard/core/element.hpp"
#include "typeshard/core/index.hpp"
#include "typeshard/io/file.hpp"
#include "typeshard/io/json_parser.hpp"
#include "typeshard/io/stored_tensor.hpp"

namespace typeshard::detail {

struct TensorToWrite {
  std::string name;
  DType dtype = DType::f32;
  std::vector<Index> shape;
  const void* data = nullptr;  // dense and row-major
};

// Returns the tensor's size in bytes.
inline Index add_header_entry(Json& header, const TensorToWrite& tensor, Index position, const std::string& file) {
  const auto refuse = [&](const std::string& problem) { throw_tensor_error(file, tensor.name, problem); };
  try {
    static_cast<void>(Json(tensor.name).dump());
  } catch (const Json::type_error&) {
    refuse("cannot be written: its name is not UTF-8");
  }
  if (header.contains(tensor.name)) refuse("cannot be written: its name is already taken");
  const Index count = checked_element_count(tensor.shape).value_or(-1);
  if (count < 0 || count > max_elements - position || tensor.shape.size() > max_stored_dims) {
    refuse("cannot be written with the shape " + list_text(tensor.shape));
  }
  if (count > 0 && tensor.data == nullptr) refuse("cannot be written: it has no data");

  const Index bytes = count * size_of(tensor.dtype);
  Json& entry = header[tensor.name];
  entry["dtype"] = std::string(stored_type_of(tensor.dtype).name);
  entry["shape"] = tensor.shape;
  entry["data_offsets"] = std::vector{position, position + bytes};
  return bytes;
}

// Readers see the old file or the new one, never a part; after an error the old one remains.
inline void write_safetensors(const std::filesystem::path& path, std::span<const TensorToWrite> tensors) {
  Json header;
  header["__metadata__"]["format"] = "pt";
  std::vector<std::pair<const void*, Index>> pieces;
  Index position = 0;
  // Wide types first, after a header padded to 8 bytes, leave every tensor aligned for readers that map the file.
  for (const Index width : {8, 4, 2}) {
    for (const TensorToWrite& tensor : tensors) {
      if (size_of(tensor.dtype) != width) continue;
      pieces.emplace_back(tensor.data, add_header_entry(header, tensor, position, path.string()));
      position += pieces.back().second;
    }
  }
  std::string text = header.dump();
  text.append((8 - text.size() % 8) % 8, ' ');
  const auto length = static_cast<Index>(text.size());
  if (length > max_json_bytes) {
    throw_file_error(path.string(),
                     "cannot be written: its header exceeds " + std::to_string(max_json_bytes) + " bytes");
  }

  ReplacementFile file(path.string());
  file.write(&length, sizeof length);
  file.write(text.data(), length);
  for (const auto& [data, bytes] : pieces) file.write(data, bytes);
  file.commit();
}

}  // namespace typeshard::detail
