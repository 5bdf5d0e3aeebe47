// Writes whole tensors from host memory to one safetensors file.
#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "typeshard/core/element.hpp"
#include "typeshard/core/index.hpp"
#include "typeshard/io/file.hpp"
#include "typeshard/io/json.hpp"
#include "typeshard/io/stored_tensor.hpp"

namespace typeshard::detail {

struct TensorToWrite {
  std::string name;
  DType dtype = DType::f32;
  std::vector<Index> shape;
  const void* data = nullptr;  // dense and row-major
  // Overrides `dtype` for a tensor that is written byte for byte, and so may have any safetensors type.
  StoredType copied_type{};

  StoredType type() const { return copied_type.bits > 0 ? copied_type : stored_type_of(dtype); }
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

  const Index bytes = tensor.type().bytes_of(count);
  header[tensor.name] = {{"dtype", std::string(tensor.type().name)},
                         {"shape", tensor.shape},
                         {"data_offsets", {position, position + bytes}}};
  return bytes;
}

// The bytes that precede the data: the header's length, then its text padded to a multiple of 8.
inline std::string framed_header(const Json& header, const std::string& file) {
  std::string text = header.dump();
  text.append((8 - text.size() % 8) % 8, ' ');
  const auto length = static_cast<Index>(text.size());
  if (length > max_json_bytes) {
    throw_file_error(file, "cannot be written: its header exceeds " + std::to_string(max_json_bytes) + " bytes");
  }
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + text;
}

// The header and the tensors' offsets of a file that is about to be written.
struct FileLayout {
  std::string header;
  // Each tensor's offset from the start of the file.
  std::vector<Index> positions;
  Index bytes = 0;

  // Makes a file of the full size, into which any rank can then write its part.
  void create(OutputFile&& file) const {
    file.resize(bytes);
    file.write(0, header.data(), std::ssize(header));
    file.finish();
  }
};

inline FileLayout lay_out_file(std::span<const TensorToWrite> tensors, const std::string& file) {
  Json header;
  header["__metadata__"]["format"] = "pt";  // transformers requires this.
  FileLayout layout{{}, std::vector<Index>(tensors.size())};
  // Wide types first, after a header padded to 8 bytes, leave every tensor aligned for readers that map the file.
  for (const Index width : {8, 4, 2, 1}) {
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      if (ceil_div(tensors[i].type().bits, 8) != width) continue;
      layout.positions[i] = layout.bytes;
      layout.bytes += add_header_entry(header, tensors[i], layout.bytes, file);
    }
  }
  layout.header = framed_header(header, file);
  for (Index& position : layout.positions) position += std::ssize(layout.header);
  layout.bytes += std::ssize(layout.header);
  return layout;
}

// Readers see the old file or the new one, never a part; after an error the old one remains.
inline void write_safetensors(const std::filesystem::path& path, std::span<const TensorToWrite> tensors) {
  const FileLayout layout = lay_out_file(tensors, path.string());
  ReplacementFile file(path.string());
  OutputFile out(file.temporary_path(), 0, path.string());
  out.write(0, layout.header.data(), std::ssize(layout.header));
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const TensorToWrite& tensor = tensors[i];
    const Index bytes = *checked_element_count(tensor.shape) * size_of(tensor.dtype);
    if (bytes > 0 && tensor.data == nullptr) {
      throw_tensor_error(path.string(), tensor.name, "cannot be written: it has no data");
    }
    out.write(layout.positions[i], tensor.data, bytes);
  }
  out.finish();
  file.commit();
}

}  // namespace typeshard::detail
