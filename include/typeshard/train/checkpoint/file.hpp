// Reads one safetensors file of a checkpoint: checks it against the manifest, and fills pieces from it.
#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "typeshard/io/nearest_names.hpp"
#include "typeshard/io/safetensors_header.hpp"
#include "typeshard/io/sharded_file.hpp"
#include "typeshard/train/checkpoint/folder.hpp"

namespace typeshard::detail {

// It stays open, so that what was verified is what is read.
class CheckpointFile {
 public:
  TYPESHARD_COLD CheckpointFile(const std::string& path, FileRecord record)
      : file_(present(path)), record_(std::move(record)) {
    if (file_.size() != record_.bytes) {
      file_.refuse_lfs_pointer();
      throw_file_error(path, join({file_.size() < record_.bytes ? "is truncated" : "is damaged", ": it has ",
                                   file_.size(), " bytes, but was saved with ", record_.bytes}));
    }
    if (checksum_of(file_.read_text(0, record_.header_bytes)) != record_.header) {
      throw_file_error(path, "is damaged: the checksum of its header does not match");
    }
    for (StoredTensor& tensor : read_safetensors_header(path)) {
      if (!record_.tensors.contains(tensor.name)) throw_tensor_error(path, tensor.name, "is not in the manifest");
      dtype_of_stored(tensor);
      tensors_[tensor.name] = std::move(tensor);
    }
  }

  const StoredTensor* find(const std::string& name) const {
    const auto found = tensors_.find(name);
    return found != tensors_.end() ? &found->second : nullptr;
  }

  // The tensor `name`, which must be fit to fill `x`.
  TYPESHARD_COLD const StoredTensor& source_for(const std::string& name, const TensorImpl& x) const {
    const StoredTensor* tensor = find(name);
    if (tensor == nullptr) refuse_missing(name);
    const std::span<const Index> shape(x.layout.extent, to_size(x.layout.dims));
    if (!std::ranges::equal(shape, tensor->shape)) {
      throw_tensor_error(tensor->file, name,
                         "has shape " + list_text(tensor->shape) + ", but the model's has " + list_text(shape));
    }
    const DType stored = dtype_of_stored(*tensor);
    if (stored != x.layout.dtype && !(is_floating(stored) && is_floating(x.layout.dtype))) {
      throw_tensor_error(tensor->file, name,
                         join({"holds ", name_of(stored), ", but the model's holds ", name_of(x.layout.dtype)}));
    }
    return *tensor;
  }

  // Nothing that was saved may be dropped in silence, unless its name has this ending.
  TYPESHARD_COLD void require_all_in(const ShardIndex& roster, const char* optional_ending) const {
    for (const auto& named : tensors_) {
      if (roster.entries().contains(named.first)) continue;
      if (optional_ending != nullptr && named.first.ends_with(optional_ending)) continue;
      throw_tensor_error(file_.path(), named.first,
                         "was saved, but no rank has a place for it; to load only some tensors, call load_into for "
                         "each, on Safetensors(checkpoint.model_file())");
    }
  }

  // Collective. Each member reads an equal share of every tensor, whatever piece it will load.
  TYPESHARD_COLD void verify(const DeviceMesh& mesh, const CallSite& site) const {
    std::vector<Checksum> sums;
    together(mesh, site, [&] {
      for (const auto& named : tensors_) {
        // Small tensors have few shares, which go to different members.
        sums.push_back(sum_of_share(named.second, mesh.size(), (mesh.index() + std::ssize(sums)) % mesh.size()));
      }
    });
    std::vector<Checksum> all(sums.size() * to_size(mesh.size()));
    gather_on_host(mesh, sums.data(), std::ssize(sums) * 8, all.data(), site);
    std::size_t number = 0;
    for (const auto& named : tensors_) {
      Checksum total = 0;
      for (std::size_t at = number++; at < all.size(); at += sums.size()) total += all[at];
      if (total == record_.tensors.at(named.first)) continue;
      throw_tensor_error(file_.path(), named.first, "is damaged: its checksum does not match");
    }
  }

  TYPESHARD_COLD void read(const StoredTensor& tensor, const TensorImpl& x) const {
    const Index size = x.element_size();
    const auto put = [&](Index first, Index count, const std::byte* in) {
      x.rank().queue().upload(dense_copy(count), size, in, x.data + first * size);
    };
    stream_elements(copy_between(whole_box(x.layout), x.box), 0, x.box.count, source_of(tensor), {x.layout.dtype, put});
  }

  static DType dtype_of_stored(const StoredTensor& tensor) {
    for (int t = 0; t <= static_cast<int>(DType::u64); ++t) {
      if (stored_types[t].name == tensor.dtype.name) return static_cast<DType>(t);
    }
    throw_tensor_error(tensor.file, tensor.name, "has an element type that no checkpoint holds");
  }

 private:
  static std::string present(const std::string& path) {
    if (!is_present(path)) throw_file_error(path, "is missing from the checkpoint");
    return path;
  }

  [[noreturn]] void refuse_missing(const std::string& name) const {
    std::vector<std::string> names;
    names.reserve(tensors_.size());
    for (const auto& named : tensors_) names.push_back(named.first);
    refuse_missing_tensor(file_.path(), name, names);
  }

  Source source_of(const StoredTensor& tensor) const {
    const Index size = tensor.dtype.bits / 8;
    return {dtype_of_stored(tensor), tensor.bytes / size,
            [this, size, position = tensor.position](Index first, Index count, std::byte* out) {
              file_.read(position + first * size, count * size, out);
            }};
  }

  Checksum sum_of_share(const StoredTensor& tensor, Index parts, Index part) const {
    const Source source = source_of(tensor);
    const Range share = share_of(source.count, parts, part);
    Checksum sum = 0;
    const auto put = [&](Index first, Index count, const std::byte* in) {
      sum += checksum_of(in, size_of(source.dtype), first, count);
    };
    stream_elements(dense_copy(source.count), share.offset, share.offset + share.extent, source, {source.dtype, put});
    return sum;
  }

  InputFile file_;
  FileRecord record_;
  std::map<std::string, StoredTensor> tensors_;
};

}  // namespace typeshard::detail
