// Opens a GGUF file, or all the parts of a split one.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "typeshard/io/gguf_header.hpp"
#include "typeshard/io/tensor_file.hpp"

namespace typeshard {

namespace detail {

struct GgufContents {
  GgufMetadata metadata;
  StoredTensors tensors;
};

// How the name of a part ends, such as "-00001-of-00003.gguf". `part` counts from 0, as split.no does.
inline std::string gguf_part_suffix(int part, int parts) {
  const auto padded = [](int number) { return std::to_string(100000 + number).substr(1); };
  return join({"-", padded(part + 1), "-of-", padded(parts), ".gguf"});
}

// The first part holds the metadata.
TYPESHARD_COLD inline GgufContents join_gguf_parts(const GgufMetadata& given, int parts) {
  const std::string suffix = gguf_part_suffix(given.get<std::uint16_t>("split.no"), parts);
  if (!given.file.ends_with(suffix) || given.get<int>("split.no") >= parts) {
    throw_file_error(given.file, join({"is said to be part ", given.get<int>("split.no") + 1, " of ", parts,
                                       "; expected one of the parts, under a name that ends in ", suffix}));
  }
  const auto total = given.get<Index>("split.tensors.count");
  GgufContents whole;
  for (int part = 0; part < parts; ++part) {
    const std::string path = given.file.substr(0, given.file.size() - suffix.size()) + gguf_part_suffix(part, parts);
    std::error_code ignored;
    if (!std::filesystem::exists(path, ignored)) {
      throw_file_error(path, join({"is missing: it is part ", part + 1, " of ", parts}));
    }
    GgufHeader header(path);
    using Expected = std::pair<const char*, Index>;
    for (const auto& [key, expected] :
         {Expected{"split.no", part}, {"split.count", parts}, {"split.tensors.count", total}}) {
      const auto found = header.metadata.get<Index>(key);
      if (found != expected) header.metadata.refuse(key, join({"is ", found, "; expected ", expected}));
    }
    whole.tensors.merge(header.tensors);
    for (const auto& repeated : header.tensors) {
      throw_tensor_error(path, repeated.first, "is also in " + whole.tensors.at(repeated.first).file);
    }
    if (part == 0) whole.metadata = std::move(header.metadata);
  }
  if (const Index found = std::ssize(whole.tensors); found != total) {
    given.refuse("split.tensors.count", join({"is ", total, ", but the parts hold ", found, " tensors"}));
  }
  return whole;
}

TYPESHARD_COLD inline GgufContents read_gguf(const std::filesystem::path& path) {
  if (path.empty()) throw_file_error("''", "expected the path of a GGUF file");
  std::error_code ignored;
  // The working directory may change before a read.
  GgufHeader header(std::filesystem::absolute(path, ignored).string());
  // A file that was merged from parts has a count of 0.
  const int parts = header.metadata.get<std::uint16_t>("split.count", 0);
  if (parts > 1) return join_gguf_parts(header.metadata, parts);
  return {std::move(header.metadata), std::move(header.tensors)};
}

}  // namespace detail

/// An open GGUF file of version 2 or 3. Any part of a split file opens them all. Opening checks every header.
class Gguf : public TensorFile {
 public:
  explicit Gguf(const std::filesystem::path& path) : Gguf(detail::read_gguf(path)) {}

  /// The keys of the metadata, in alphabetical order.
  std::vector<std::string> keys() const {
    std::vector<std::string> keys;
    keys.reserve(metadata_->entries.size());
    for (const auto& named : metadata_->entries) keys.push_back(named.first);
    return keys;
  }
  bool has(const std::string& key) const { return metadata_->entries.contains(key); }

  /// `T` is bool, an integer or floating type, std::string, or a std::vector of one of them. An integer of any width
  /// is read as any number type that it fits.
  template <detail::GgufValue T>
  T get(const std::string& key) const {
    return metadata_->get<T>(key);
  }
  /// `fallback` if the key is missing. A value of another type is still an error.
  template <detail::GgufValue T>
  T get(const std::string& key, T fallback) const {
    return metadata_->get<T>(key, std::move(fallback));
  }

  /// Throws an Error that names the file and the key. `problem` continues the sentence: "is 3; expected 4".
  [[noreturn]] void refuse(const std::string& key, const std::string& problem) const {
    metadata_->refuse(key, problem);
  }

 private:
  explicit Gguf(detail::GgufContents contents)
      : TensorFile(std::make_shared<detail::TensorFiles>(contents.metadata.file, std::move(contents.tensors))),
        metadata_(std::make_shared<detail::GgufMetadata>(std::move(contents.metadata))) {}

  std::shared_ptr<const detail::GgufMetadata> metadata_;
};

}  // namespace typeshard
