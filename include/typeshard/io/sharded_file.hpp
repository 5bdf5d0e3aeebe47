// Writes one safetensors file from all the ranks of a mesh, each writing its own pieces in place.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "typeshard/io/checksum.hpp"
#include "typeshard/io/chunks.hpp"
#include "typeshard/io/safetensors_writer.hpp"
#include "typeshard/runtime/entry.hpp"

namespace typeshard::detail {

struct NamedArray {
  std::string name;
  Array array;
};

// Collective. Throws if the ranks did not compute the tensors alike, or if replicas differ.
TYPESHARD_COLD inline void verify_saved(const DeviceMesh& mesh, const std::vector<NamedArray>& tensors,
                                        const CallSite& site) {
  Lineage all;
  for (const auto& [name, x] : tensors) {
    OpScope scope(x->rank(), site, mix_text(0, name.c_str()));
    scope.add_operand(*x);
    if (has_replicas(x->layout)) scope.add_data(*x);
    x->rank().log().merge(all, within_copies(scope.lineage(), x->mesh), MergeOrder::any);
  }
  verify_lineage(mesh, all, site);
}

// One tensor of the file, with this rank's piece of it.
struct ShardToWrite {
  ShardToWrite(std::string stored_name, Array value)
      : name(std::move(stored_name)),
        array(std::move(value)),
        dtype(array->layout.dtype),
        shape(extents_of(array->layout)),
        window(whole_box(array->layout)) {}

  std::string name;
  Array array;
  DType dtype;
  Extents shape;
  // The array's dimensions in stored order; empty if they are not permuted.
  std::vector<int> order;
  // The box of the permuted array that is stored.
  Box window;
  // Tensors on the same mesh that are concatenated to this one, along dimension `appended_along` of `shape`.
  std::vector<ShardToWrite> appended;
  int appended_along = 0;
};

// Collective. Returns every rank's `own`, concatenated in mesh order.
inline std::vector<Checksum> all_gather_checksums(const DeviceMesh& mesh, const std::vector<Checksum>& own,
                                                  const CallSite& site) {
  std::vector<Checksum> all(own.size() * to_size(mesh.size()));
  all_gather_on_host(mesh, own.data(), std::ssize(own) * 8, all.data(), site);
  return all;
}

inline Extents stored_shape(const ShardToWrite& tensor) {
  Extents shape = tensor.shape;
  for (const ShardToWrite& next : tensor.appended)
    shape.at[tensor.appended_along] += next.shape.at[tensor.appended_along];
  return shape;
}

// A tensor that is copied from another file, byte for byte. Only the mesh's rank 0 has that file open.
struct CopiedTensor {
  std::string name;
  StoredTensor source;
  std::shared_ptr<const InputFile> file;
};

// The mesh's rank 0 calls `layout().create`; after a barrier, every rank calls `write`.
class ShardedFile {
 public:
  // Collective. `known_as` names the file in messages. Every rank passes the same `copies`.
  TYPESHARD_COLD ShardedFile(const DeviceMesh& mesh, std::vector<ShardToWrite> tensors, const std::string& known_as,
                             const CallSite& site, std::vector<CopiedTensor> copies = {})
      : mesh_(mesh),
        site_(site),
        tensors_(std::move(tensors)),
        copies_(std::move(copies)),
        shard_index_(mesh, shards_of(tensors_), site) {
    if (!mesh.rank().queue().holds_data()) fail(site, {"a dry run holds no data, so it has nothing to save"});
    std::vector<TensorToWrite> all;
    for (const auto& [name, entry] : shard_index_.entries()) {
      index_of_[name] = all.size();
      all.push_back({name, entry.dtype, {entry.shape.at, entry.shape.at + entry.shape.dims}});
      if (entry.dtype == DType::c128) all.back().shape.push_back(2);
    }
    for (const CopiedTensor& copy : copies_)
      all.push_back({copy.name, {}, copy.source.shape, nullptr, copy.source.dtype});
    // Every rank has the same list, so if this throws, it throws on all ranks.
    layout_ = lay_out_file(all, known_as);
    std::vector<NamedArray> parts;
    for (const ShardToWrite& tensor : tensors_) {
      parts.push_back({tensor.name, tensor.array});
      for (const ShardToWrite& next : tensor.appended) parts.push_back({tensor.name, next.array});
    }
    verify_saved(mesh, parts, site);
  }

  const FileLayout& layout() const { return layout_; }

  // Collective. Returns, once the file is on the disk, the checksum of each tensor. A failure is thrown on all ranks.
  TYPESHARD_COLD std::map<std::string, Checksum> write(const std::string& path, const std::string& known_as) const {
    // First half: checksums of what this rank writes. Second half: of its pieces of tensors that another submesh owns.
    const std::size_t count = index_of_.size();
    std::vector<Checksum> sums(2 * count);
    // Sorted by name, so that all ranks run their collectives in the same order.
    std::map<std::string, const ShardToWrite*> sorted;
    for (const ShardToWrite& tensor : tensors_) sorted[tensor.name] = &tensor;

    DeferredError deferred(mesh_, site_);
    std::optional<OutputFile> file;
    deferred.run([&] { file.emplace(path, 0, known_as); });
    for (const auto& named : sorted) {
      const ShardToWrite& tensor = *named.second;
      const bool is_owner = shard_index_.owns(shard_of(tensor));
      const OutputFile* out = is_owner && file ? &*file : nullptr;
      Checksum& sum = sums[index_of_.at(tensor.name) + (is_owner ? 0 : count)];
      const auto row_of = [&](const Extents& shape) { return product(shape.at, tensor.appended_along, shape.dims); };
      Rows rows{0, row_of(tensor.shape), row_of(stored_shape(tensor))};
      sum = write_part(tensor, rows, out, deferred);
      for (const ShardToWrite& next : tensor.appended) {
        rows.offset += std::exchange(rows.length, row_of(next.shape));
        sum += write_part(next, rows, out, deferred);
      }
    }
    if (mesh_.index() == 0) deferred.run([&] { write_copies(*file); });
    deferred.run([&] { file->finish(); });
    deferred.throw_on_all_ranks();
    return checked_totals(sums);
  }

 private:
  // One concatenated part fills `length` elements, from `offset` on, of each stored row of `whole_length` elements.
  struct Rows {
    Index offset, length, whole_length;
  };

  static ShardEntry shard_of(const ShardToWrite& tensor) {
    return {tensor.name, tensor.array.get(), tensor.dtype, stored_shape(tensor)};
  }

  static std::vector<ShardEntry> shards_of(const std::vector<ShardToWrite>& tensors) {
    std::vector<ShardEntry> shards;
    shards.reserve(tensors.size());
    for (const ShardToWrite& tensor : tensors) shards.push_back(shard_of(tensor));
    return shards;
  }

  // With a null `file`, only computes the checksum.
  Checksum write_part(const ShardToWrite& part, const Rows& rows, const OutputFile* file,
                      DeferredError& deferred) const {
    const Index size = size_of(part.dtype);
    const Index position = layout_.positions[index_of_.at(part.name)];
    Checksum sum = 0;
    const auto put = [&](Index first, Index left, const std::byte* in) {
      for (Index count = 0; left > 0; first += count, left -= count, in += count * size) {
        count = min(left, rows.length - first % rows.length);
        const Index index = first / rows.length * rows.whole_length + rows.offset + first % rows.length;
        sum += checksum_of(in, size, index, count);
        if (file != nullptr) file->write(position + index * size, in, count * size);
      }
    };
    const auto visit = [&](const Copy& loops, Range range, const Source& source) {
      deferred.run(
          [&] { stream_elements(loops, range.offset, range.offset + range.extent, source, {part.dtype, put}); });
    };
    for_each_chunk(*permuted(part.array, part.order, site_), part.window, visit, site_);
    return sum;
  }

  void write_copies(const OutputFile& file) const {
    for (std::size_t slot = index_of_.size(); const CopiedTensor& copy : copies_) {
      const Index position = layout_.positions[slot++];
      for (Index at = 0; at < copy.source.bytes; at += staging_bytes) {
        const std::string bytes =
            copy.file->read_text(copy.source.position + at, min(staging_bytes, copy.source.bytes - at));
        file.write(position + at, bytes.data(), std::ssize(bytes));
      }
    }
  }

  // Sums the ranks' checksums. Throws if two submeshes hold different values under one name, since only one is stored.
  std::map<std::string, Checksum> checked_totals(const std::vector<Checksum>& sums) const {
    const std::vector<Checksum> all = all_gather_checksums(mesh_, sums, site_);
    std::map<std::string, Checksum> totals;
    for (const auto& [name, slot] : index_of_) {
      Checksum& total = totals[name];
      for (std::size_t at = slot; at < all.size(); at += sums.size()) total += all[at];
    }
    together(mesh_, site_, [&] {
      for (const ShardToWrite& tensor : tensors_) {
        if (shard_index_.owns(shard_of(tensor))) continue;
        const DeviceMesh& view = tensor.array->mesh;
        Checksum total = 0;
        for (Index member = 0; member < mesh_.size(); ++member) {
          if (view.copy_of_rank(global_rank(mesh_, member)) != view.copy_of_rank(view.rank().index())) continue;
          total += all[to_size(member) * sums.size() + index_of_.size() + index_of_.at(tensor.name)];
        }
        if (total == totals.at(tensor.name)) continue;
        fail({"tensors with one name must be replicas, but '", tensor.name, "' has one value on rank ",
              shard_index_.entries().at(tensor.name).first_rank, " and another on mesh ", view.describe(),
              "; give each stage's layers their names in the whole model"});
      }
    });
    return totals;
  }

  const DeviceMesh& mesh_;
  CallSite site_;
  std::vector<ShardToWrite> tensors_;
  std::vector<CopiedTensor> copies_;
  ShardIndex shard_index_;
  std::map<std::string, std::size_t> index_of_;
  FileLayout layout_;
};

// Collective. Throws on every rank unless all pass the same `text`, such as the path of a shared file.
TYPESHARD_COLD inline void require_same(const DeviceMesh& mesh, const std::string& text, const char* what,
                                        const CallSite& site) {
  const GatheredStrings texts = all_gather_strings(mesh, text, site);
  if (texts.distinct.size() == 1) return;
  fail(site, {"every rank must give the same ", what, ", but one gave ", in_quotes(texts.distinct[0]), " and another ",
              in_quotes(texts.distinct[1])});
}

// Collective. Replaces `path` atomically by a file of that layout, which every rank fills in `write(temporary_path)`.
template <std::invocable<const std::string&> Write>
void write_shared_file(const DeviceMesh& mesh, const std::string& path, const FileLayout& layout, const CallSite& site,
                       const Write& write) {
  std::optional<ReplacementFile> target;
  together(mesh, site, [&] {
    if (mesh.index() == 0) layout.create({target.emplace(path).temporary_path(), 0, path});
  });
  write(broadcast_string(mesh, target ? target->temporary_path() : "", site));
  together(mesh, site, [&] {
    if (target) target->commit();
  });
}

}  // namespace typeshard::detail
