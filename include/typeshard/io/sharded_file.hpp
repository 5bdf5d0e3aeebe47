// Writes one safetensors file from all the ranks of a mesh, each putting its pieces where the whole tensors have them.
#pragma once

#include <iterator>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "typeshard/io/checksum.hpp"
#include "typeshard/io/chunks.hpp"
#include "typeshard/io/safetensors_writer.hpp"
#include "typeshard/io/saved_tensors.hpp"

namespace typeshard::detail {

// One tensor of the file, and where this rank's piece of it comes from.
struct Outgoing {
  Outgoing(std::string stored_name, Array value)
      : name(std::move(stored_name)),
        array(std::move(value)),
        dtype(array->layout.dtype),
        shape(extents_of(array->layout)),
        window(whole_box(array->layout)) {}

  std::string name;
  Array array;
  DType dtype;
  Extents shape;
  // The array's dimensions in the order in which they are stored; empty for their own.
  std::vector<int> order;
  // What is stored of the array, in that order of dimensions.
  Box window;
  // Others, on the same mesh, that follow it along one dimension of `shape`.
  std::vector<Outgoing> appended;
  int appended_along = 0;
};

inline Extents stored_shape(const Outgoing& tensor) {
  Extents shape = tensor.shape;
  for (const Outgoing& next : tensor.appended) shape.at[tensor.appended_along] += next.shape.at[tensor.appended_along];
  return shape;
}

// A tensor that goes from another file into this one, byte for byte. Only the mesh's first member has that file open.
struct CopiedTensor {
  std::string name;
  StoredTensor source;
  std::shared_ptr<const InputFile> file;
};

// The first member calls `create`, and once all know that it has, all call `write`.
class ShardedFile {
 public:
  // Collective. `known_as` names the file in messages. Every member gives the same `copies`.
  TYPESHARD_COLD ShardedFile(const DeviceMesh& mesh, std::vector<Outgoing> tensors, const std::string& known_as,
                             const CallSite& site, std::vector<CopiedTensor> copies = {})
      : mesh_(mesh),
        site_(site),
        own_(std::move(tensors)),
        copies_(std::move(copies)),
        roster_(mesh, claims_of(own_), site) {
    if (!mesh.rank().queue().holds_data()) fail(site, {"a dry run holds no data, so it has nothing to save"});
    std::vector<TensorToWrite> all;
    for (const auto& [name, entry] : roster_.entries()) {
      numbers_[name] = all.size();
      all.push_back({name, entry.dtype, {entry.shape.at, entry.shape.at + entry.shape.dims}});
    }
    for (const CopiedTensor& copy : copies_)
      all.push_back({copy.name, {}, copy.source.shape, nullptr, copy.source.dtype});
    // Every rank has the same list, and so the same error.
    layout_ = lay_out_file(all, known_as);
    SavedTensors saved(mesh, site);
    for (const Outgoing& tensor : own_) {
      saved.add(tensor.name, *tensor.array);
      for (const Outgoing& next : tensor.appended) saved.add(tensor.name, *next.array);
    }
    saved.verify();
  }

  const std::string& header() const { return layout_.header; }
  Index bytes() const { return std::ssize(layout_.header) + layout_.data_bytes; }

  void create(OutputFile&& file) const {
    file.resize(bytes());
    file.write(0, header().data(), std::ssize(header()));
    file.finish();
  }

  // Collective. Returns, once the file is on the disk, the checksum of each tensor. A failure is thrown on all ranks.
  TYPESHARD_COLD std::map<std::string, Checksum> write(const std::string& path, const std::string& known_as) const {
    // For each tensor, what this rank wrote of it; then what it would have, had its copy been the owner.
    const std::size_t count = numbers_.size();
    std::vector<Checksum> sums(2 * count);
    // By name, so that the ranks' collectives come in one order.
    std::map<std::string, const Outgoing*> sorted;
    for (const Outgoing& tensor : own_) sorted[tensor.name] = &tensor;

    Attempt attempt(mesh_, site_);
    std::optional<OutputFile> file;
    attempt.run([&] { file.emplace(path, 0, known_as); });
    for (const auto& named : sorted) {
      const Outgoing& tensor = *named.second;
      const bool is_owner = roster_.owns(claim_of(tensor));
      const OutputFile* out = is_owner && file ? &*file : nullptr;
      Checksum& sum = sums[numbers_.at(tensor.name) + (is_owner ? 0 : count)];
      const auto row_of = [&](const Extents& shape) { return product(shape.at, tensor.appended_along, shape.dims); };
      Rows rows{0, row_of(tensor.shape), row_of(stored_shape(tensor))};
      sum = write_part(tensor, rows, out, attempt);
      for (const Outgoing& next : tensor.appended) {
        rows.offset += std::exchange(rows.length, row_of(next.shape));
        sum += write_part(next, rows, out, attempt);
      }
    }
    if (mesh_.index() == 0) attempt.run([&] { write_copies(*file); });
    attempt.run([&] { file->finish(); });
    attempt.settle();
    return checked_totals(sums);
  }

 private:
  // A part of a stored tensor has `length` elements from `offset` on in each row of `whole_length`.
  struct Rows {
    Index offset, length, whole_length;
  };

  static ShardEntry claim_of(const Outgoing& tensor) {
    return {tensor.name, tensor.array.get(), tensor.dtype, stored_shape(tensor)};
  }

  static std::vector<ShardEntry> claims_of(const std::vector<Outgoing>& tensors) {
    std::vector<ShardEntry> claims;
    claims.reserve(tensors.size());
    for (const Outgoing& tensor : tensors) claims.push_back(claim_of(tensor));
    return claims;
  }

  // Without a file, it only takes the checksum.
  Checksum write_part(const Outgoing& part, const Rows& rows, const OutputFile* file, Attempt& attempt) const {
    const Index size = size_of(part.dtype);
    const Index position = std::ssize(header()) + layout_.positions[numbers_.at(part.name)];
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
      attempt.run(
          [&] { stream_elements(loops, range.offset, range.offset + range.extent, source, {part.dtype, put}); });
    };
    for_each_stretch(*permuted(part.array, part.order, site_), part.window, visit, site_);
    return sum;
  }

  void write_copies(const OutputFile& file) const {
    for (std::size_t number = numbers_.size(); const CopiedTensor& copy : copies_) {
      const Index position = std::ssize(header()) + layout_.positions[number++];
      for (Index at = 0; at < copy.source.bytes; at += staging_bytes) {
        const std::string bytes =
            copy.file->read_text(copy.source.position + at, min(staging_bytes, copy.source.bytes - at));
        file.write(position + at, bytes.data(), std::ssize(bytes));
      }
    }
  }

  // Only one copy of a tensor is stored, so copies that differ would be lost.
  std::map<std::string, Checksum> checked_totals(const std::vector<Checksum>& sums) const {
    std::vector<Checksum> all(sums.size() * to_size(mesh_.size()));
    gather_on_host(mesh_, sums.data(), std::ssize(sums) * 8, all.data(), site_);
    std::map<std::string, Checksum> totals;
    for (const auto& [name, number] : numbers_) {
      Checksum& total = totals[name];
      for (std::size_t at = number; at < all.size(); at += sums.size()) total += all[at];
    }
    together(mesh_, site_, [&] {
      for (const Outgoing& tensor : own_) {
        if (roster_.owns(claim_of(tensor))) continue;
        const DeviceMesh& view = tensor.array->mesh;
        Checksum total = 0;
        for (Index member = 0; member < mesh_.size(); ++member) {
          if (view.copy_of_rank(rank_of_member(mesh_, member)) != view.copy_of_rank(view.rank().index())) continue;
          total += all[to_size(member) * sums.size() + numbers_.size() + numbers_.at(tensor.name)];
        }
        if (total == totals.at(tensor.name)) continue;
        fail({"tensors with one name must be replicas, but '", tensor.name, "' has one value on rank ",
              roster_.entries().at(tensor.name).first_rank, " and another on mesh ", view.describe(),
              "; give each stage's layers their names in the whole model"});
      }
    });
    return totals;
  }

  const DeviceMesh& mesh_;
  CallSite site_;
  std::vector<Outgoing> own_;
  std::vector<CopiedTensor> copies_;
  ShardIndex roster_;
  std::map<std::string, std::size_t> numbers_;
  FileLayout layout_;
};

// Collective: ranks that write one file must be given one path.
TYPESHARD_COLD inline void require_same(const DeviceMesh& mesh, const std::string& text, const char* what,
                                        const CallSite& site) {
  const Texts texts = gather_texts(mesh, text, site);
  if (texts.distinct.size() == 1) return;
  fail(site, {"every rank must give the same ", what, ", but one gave ", in_quotes(texts.distinct[0]), " and another ",
              in_quotes(texts.distinct[1])});
}

}  // namespace typeshard::detail
