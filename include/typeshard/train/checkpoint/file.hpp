// Reads one safetensors file of a checkpoint: checks it against the manifest, and fills pieces from it.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "typeshard/io/safetensors_header.hpp"
#include "typeshard/io/sharded_file.hpp"
#include "typeshard/train/checkpoint/folder.hpp"

namespace typeshard::detail {

// The file stays open, so that the bytes that were verified are the bytes that are read.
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
    tensors_ = read_safetensors_header(path);
    for (const auto& [name, tensor] : tensors_) {
      if (!record_.tensors.contains(name)) throw_tensor_error(path, name, "is not in the manifest");
      dtype_of_stored(tensor);
    }
  }

  bool contains(const std::string& name) const { return tensors_.contains(name); }

  // The tensor `name`. Throws unless it has x's shape, and an element type that converts to x's.
  TYPESHARD_COLD const StoredTensor& source_for(const std::string& name, const TensorImpl& x) const {
    const StoredTensor& tensor = find_tensor(tensors_, file_.path(), name);
    const DType stored = dtype_for(tensor, x);
    std::vector<Index> shape(x.layout.extent, x.layout.extent + x.layout.dims);
    if (stored == DType::c128) shape.push_back(2);
    if (!std::ranges::equal(shape, tensor.shape)) {
      throw_tensor_error(tensor.file, name,
                         "has shape " + list_text(tensor.shape) + ", but the model's has " + list_text(shape));
    }
    if (stored != x.layout.dtype && !(is_floating(stored) && is_floating(x.layout.dtype))) {
      throw_tensor_error(tensor.file, name,
                         join({"holds ", name_of(stored), ", but the model's holds ", name_of(x.layout.dtype)}));
    }
    return tensor;
  }

  // Throws if no rank loads a saved tensor, unless its name ends in `optional_suffix`.
  TYPESHARD_COLD void require_all_in(const ShardIndex& shard_index, const char* optional_suffix) const {
    for (const auto& named : tensors_) {
      if (shard_index.entries().contains(named.first)) continue;
      if (optional_suffix != nullptr && named.first.ends_with(optional_suffix)) continue;
      throw_tensor_error(file_.path(), named.first,
                         "was saved, but no rank has a place for it; to load only some tensors, call load_into for "
                         "each, on Safetensors(checkpoint.model_file())");
    }
  }

  // Collective. Each rank checksums an equal range of every tensor, regardless of which piece it will load.
  TYPESHARD_COLD void verify(const DeviceMesh& mesh, const CallSite& site) const {
    std::vector<Checksum> sums;
    together(mesh, site, [&] {
      for (const auto& named : tensors_) {
        // A small tensor has few non-empty ranges; rotating spreads those over the ranks.
        sums.push_back(sum_of_share(named.second, mesh.size(), (mesh.index() + std::ssize(sums)) % mesh.size()));
      }
    });
    const std::vector<Checksum> all = all_gather_checksums(mesh, sums, site);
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
    stream_elements(copy_between(whole_box(x.layout), x.box), 0, x.box.count, source_of(tensor, dtype_for(tensor, x)),
                    {x.layout.dtype, put});
  }

  static DType dtype_of_stored(const StoredTensor& tensor) {
    for (int t = 0; t <= static_cast<int>(DType::c64); ++t) {
      if (stored_types[t].name == tensor.dtype.name) return static_cast<DType>(t);
    }
    throw_tensor_error(tensor.file, tensor.name, "has an element type that no checkpoint holds");
  }

 private:
  static std::string present(const std::string& path) {
    if (!is_present(path)) throw_file_error(path, "is missing from the checkpoint");
    return path;
  }

  // A complex<double> is stored as two doubles.
  static DType dtype_for(const StoredTensor& tensor, const TensorImpl& x) {
    const DType stored = dtype_of_stored(tensor);
    return stored == DType::f64 && x.layout.dtype == DType::c128 ? DType::c128 : stored;
  }

  Source source_of(const StoredTensor& tensor, DType type) const {
    const Index size = size_of(type);
    return {type, tensor.bytes / size,
            [this, size, position = tensor.position](Index first, Index count, std::byte* out) {
              file_.read(position + first * size, count * size, out);
            }};
  }

  Checksum sum_of_share(const StoredTensor& tensor, Index parts, Index part) const {
    const Source source = source_of(tensor, dtype_of_stored(tensor));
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
  StoredTensors tensors_;
};

}  // namespace typeshard::detail
