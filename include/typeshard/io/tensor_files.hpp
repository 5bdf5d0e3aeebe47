// Finds tensors by name in one file or a set of them, and reads boxes of them.
#pragma once

#include <atomic>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "typeshard/core/element.hpp"
#include "typeshard/core/index.hpp"
#include "typeshard/io/file.hpp"
#include "typeshard/io/json.hpp"
#include "typeshard/io/safetensors_header.hpp"
#include "typeshard/io/stored_box.hpp"
#include "typeshard/io/stored_tensor.hpp"

namespace typeshard::detail {

// Every header is checked on opening. Any number of threads may call the const members.
class TensorFiles {
 public:
  // `path` is a safetensors file, an index (its name ends in .json), or a model's folder.
  explicit TensorFiles(const std::filesystem::path& path)
      : path_(locate(path).string()),
        entries_(path_.ends_with(".json") ? read_index() : read_safetensors_header(path_)) {}
  // Tensors of another format, which the caller has checked.
  TensorFiles(std::string path, StoredTensors entries) : path_(std::move(path)), entries_(std::move(entries)) {}

  // In alphabetical order.
  std::vector<std::string> names() const {
    std::vector<std::string> names;
    names.reserve(entries_.size());
    for (const auto& named : entries_) names.push_back(named.first);
    return names;
  }

  bool contains(std::string_view name) const { return entries_.contains(name); }

  const StoredTensor& entry(std::string_view name) const { return find_tensor(entries_, path_, name); }

  // Reads the box of `extent` at `offset` into dense row-major `out`. `shape` is the stored shape, or that with
  // dimensions split further. Floating types convert to each other, and integers where they fit.
  template <Element T>
  void read(std::string_view name, std::span<const Index> shape, std::span<const Index> offset,
            std::span<const Index> extent, T* out) const {
    read(name, runs_of(entry(name), shape, offset, extent), out);
  }

  // Reads `runs`, which the caller has checked to be inside the tensor.
  template <Element T>
  void read(std::string_view name, const StoredRuns& runs, T* out) const {
    const StoredTensor& tensor = entry(name);
    read_stored_runs(tensor, runs, out);
    bytes_read_ += tensor.dtype.bytes_of(runs.count * runs.length);
  }

  // Copies `runs`, which count bytes and which the caller has checked to be inside the tensor, without conversion.
  void read_bytes(const StoredTensor& tensor, const StoredRuns& runs, void* out) const {
    const InputFile file(tensor.file);
    require_unchanged(file, tensor);
    for (Index run = 0; run < runs.count; ++run) {
      file.read(tensor.position + runs.start(run), runs.length, static_cast<char*>(out) + run * runs.length);
    }
    bytes_read_ += runs.count * runs.length;
  }

  // Bytes of tensor data read so far, by all threads.
  Index bytes_read() const { return bytes_read_; }

 private:
  // Makes the path absolute, since the working directory may change before a read. Links are not resolved, since the
  // Hugging Face cache links each file of a folder to somewhere else.
  static std::filesystem::path locate(const std::filesystem::path& given) {
    namespace fs = std::filesystem;
    if (given.empty()) throw_file_error("''", "expected the path of a safetensors file or of a model's folder");
    std::error_code ignored;
    fs::path path = fs::absolute(given, ignored);
    if (!fs::is_directory(path, ignored)) return path;
    for (const char* name : {"model.safetensors", "model.safetensors.index.json"}) {
      if (fs::exists(fs::symlink_status(path / name, ignored))) return path / name;
    }
    throw_file_error(path.string(), "holds neither model.safetensors nor model.safetensors.index.json");
  }

  std::string file_in_index(const std::string& name, const Json& value) const {
    namespace fs = std::filesystem;
    const std::string text = value.is_string() ? value.get<std::string>() : "";
    const fs::path relative = fs::path(text).lexically_normal();
    if (text.empty() || text.find('\0') != std::string::npos || relative.is_absolute() || *relative.begin() == "..") {
      throw_tensor_error(path_, name,
                         "is mapped to " + describe_json(value) + "; expected a file in the index's folder");
    }
    return (fs::path(path_).parent_path() / relative).string();
  }

  StoredTensors read_index() const {
    const Json index = read_json(path_);
    if (!index.contains("weight_map") || !index["weight_map"].is_object()) {
      throw_file_error(path_, "is not a safetensors index: expected a 'weight_map' from tensor names to files");
    }
    std::map<std::string, StoredTensors> files;
    StoredTensors entries;
    for (const auto& [name, value] : index["weight_map"].get_ref<const Json::object_t&>()) {
      const std::string file = file_in_index(name, value);
      const auto [listed, is_new] = files.try_emplace(file);
      if (is_new) {
        std::error_code ignored;
        if (!std::filesystem::exists(file, ignored)) {
          throw_tensor_error(path_, name, "is mapped to " + printable(file) + ", which does not exist");
        }
        listed->second = read_safetensors_header(file);
      }
      auto tensor = listed->second.extract(name);
      if (tensor.empty()) throw_tensor_error(path_, name, "is mapped to " + file + ", which does not hold it");
      entries.insert(std::move(tensor));
    }
    // transformers loads every tensor of the listed files, in order of file name, even those that the index omits.
    for (auto& [file, unlisted] : files) {
      for (auto& [name, tensor] : unlisted) {
        const auto [known, is_new] = entries.try_emplace(name, std::move(tensor));
        if (is_new || known->second.file > file) continue;
        throw_tensor_error(path_, name, "is in both " + known->second.file + " and " + file + "; remove one of them");
      }
    }
    return entries;
  }

  std::string path_;
  StoredTensors entries_;
  mutable std::atomic<Index> bytes_read_ = 0;
};

}  // namespace typeshard::detail
