// Finds tensors by name in one safetensors file or an indexed set of them, and reads boxes of them.
#pragma once

#include <atomic>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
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
#include "typeshard/io/nearest_names.hpp"
#include "typeshard/io/safetensors_header.hpp"
#include "typeshard/io/stored_box.hpp"
#include "typeshard/io/stored_tensor.hpp"

namespace typeshard::detail {

// Every header is checked on opening. Any number of threads may call the const members.
class TensorFiles {
 public:
  using Entry = StoredTensor;

  // `path` is a safetensors file, an index (its name ends in .json), or a model's folder.
  explicit TensorFiles(const std::filesystem::path& path) : path_(locate(path).string()) {
    if (path_.ends_with(".json")) {
      open_index();
    } else {
      entries_ = entries_of(path_);
    }
  }

  // The safetensors file or the index, as an absolute path.
  const std::string& path() const { return path_; }

  // In alphabetical order.
  std::vector<std::string> names() const {
    std::vector<std::string> names;
    names.reserve(entries_.size());
    for (const auto& named : entries_) names.push_back(named.first);
    return names;
  }

  bool contains(std::string_view name) const { return entries_.contains(name); }

  const Entry& entry(std::string_view name) const {
    const auto found = entries_.find(name);
    if (found != entries_.end()) return found->second;
    refuse_missing_tensor(path_, name, names());
  }

  // Reads the box of `extent` at `offset` into dense row-major `out`. `shape` is the stored shape, or that with
  // dimensions split further. Floating types convert to each other, and integers where they fit.
  template <Element T>
  void read(std::string_view name, std::span<const Index> shape, std::span<const Index> offset,
            std::span<const Index> extent, T* out) const {
    const Entry& tensor = entry(name);
    *bytes_read_ += read_stored_runs(tensor, StoredRuns(tensor, shape, offset, extent), out);
  }

  // The same for runs that the caller has found to lie within the tensor.
  template <Element T, class Runs>
  void read(std::string_view name, const Runs& runs, T* out) const {
    *bytes_read_ += read_stored_runs(entry(name), runs, out);
  }

  // Of tensor data, by all threads so far.
  Index bytes_read() const { return *bytes_read_; }

 private:
  using Entries = std::map<std::string, Entry, std::less<>>;

  // Absolute, since the working directory may change before a read; not resolved, since the Hugging Face cache links
  // each file of a folder to somewhere else.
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

  static Entries entries_of(const std::string& file) {
    Entries entries;
    for (Entry& tensor : read_safetensors_header(file)) entries[tensor.name] = std::move(tensor);
    return entries;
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

  void open_index() {
    const Json index = read_json(path_);
    if (!index.contains("weight_map") || !index["weight_map"].is_object()) {
      throw_file_error(path_, "is not a safetensors index: expected a 'weight_map' from tensor names to files");
    }
    std::map<std::string, Entries> files;
    for (const auto& [name, value] : index["weight_map"].get_ref<const Json::object_t&>()) {
      const std::string file = file_in_index(name, value);
      const auto [listed, is_new] = files.try_emplace(file);
      if (is_new) {
        std::error_code ignored;
        if (!std::filesystem::exists(file, ignored)) {
          throw_tensor_error(path_, name, "is mapped to " + printable(file) + ", which does not exist");
        }
        listed->second = entries_of(file);
      }
      auto tensor = listed->second.extract(name);
      if (tensor.empty()) throw_tensor_error(path_, name, "is mapped to " + file + ", which does not hold it");
      entries_.insert(std::move(tensor));
    }
    // transformers loads all that the listed files hold, in the order of their names, whatever the index says.
    for (auto& [file, unlisted] : files) {
      for (auto& [name, tensor] : unlisted) {
        const auto [known, is_new] = entries_.try_emplace(name, std::move(tensor));
        if (is_new || known->second.file > file) continue;
        throw_tensor_error(path_, name, "is in both " + known->second.file + " and " + file + "; remove one of them");
      }
    }
  }

  std::string path_;
  Entries entries_;
  // On the heap, so that the class can be moved.
  std::unique_ptr<std::atomic<Index>> bytes_read_ = std::make_unique<std::atomic<Index>>(0);
};

}  // namespace typeshard::detail
