// Writes one safetensors file from all the ranks of a mesh, each putting its pieces where the whole tensors have them.
#pragma once

#include <algorithm>
#include <iterator>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "typeshard/io/checksum.hpp"
#include "typeshard/io/safetensors_writer.hpp"
#include "typeshard/io/staging.hpp"
#include "typeshard/train/roster.hpp"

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
};

TYPESHARD_COLD inline Array permuted(const Array& x, const std::vector<int>& order, const Site& site) {
  if (std::ranges::is_sorted(order)) return x;
  Layout layout = x->layout;
  for (int d = 0; d < layout.dims; ++d) {
    layout.extent[d] = x->layout.extent[order[to_size(d)]];
    for (int a = 0; a < layout.axes; ++a) {
      const Placement& p = x->layout.placement[a];
      if (p.is_shard() && p.dim == order[to_size(d)]) layout.placement[a].dim = d;
    }
  }
  Array y = allocate(x->mesh, layout, site);
  const Strides from = row_major_strides(x->box);
  const Strides to = row_major_strides(y->box);
  Copy loops;
  for (int d = 0; d < layout.dims; ++d) loops.nest(y->box.extent[d], {from.at[order[to_size(d)]], to.at[d]});
  if (y->box.count > 0) copy(*x, *y, loops);
  return y;
}

// A split of an inner dimension would take a small write for each row. Where an outer dimension can take that split
// instead, one all-to-all gives every rank long runs, in a piece of about the same size.
TYPESHARD_COLD inline Array with_long_runs(const Array& x, const Site& site) {
  constexpr Index long_run = 65536;
  const Layout& layout = x->layout;
  const Box largest = box_of(layout, Coordinate{});
  const Copy runs = copy_between(largest, whole_box(layout));
  const Index run = has_dense_rows(runs) ? runs.count[runs.dims - 1] : 1;
  if (run * x->element_size() >= long_run || largest.count <= 64 * run) return x;
  for (int d = 0; d + 1 < layout.dims; ++d) {
    const Mask moving = axes_splitting(layout, dim_range(d + 1, layout.dims));
    if (largest.extent[d] < group_size(layout, moving)) continue;
    Layout regrouped = replicated_on(layout, moving);
    for (int a = 0; a < layout.axes; ++a) {
      if (has(moving, a)) split_innermost(regrouped, a, d);
    }
    return move_to(*x, {x->mesh, regrouped}, site);
  }
  return x;
}

// One of `parts` nearly equal shares of `count` elements, none of them needlessly small.
inline Range share_of(Index count, Index parts, Index part) {
  const Index each = greater(ceil_div(count, parts), Index{1} << 14);
  const Index begin = lesser(part * each, count);
  return {begin, lesser(each, count - begin)};
}

// The first member calls `create`, and once all know that it has, all call `write`.
class ShardedFile {
 public:
  // Collective. `known_as` names the file in messages.
  TYPESHARD_COLD ShardedFile(const Arrangement& mesh, std::vector<Outgoing> tensors, const std::string& known_as,
                             const Site& site)
      : mesh_(mesh), site_(site), own_(std::move(tensors)), roster_(mesh, claims_of(own_), site) {
    std::vector<TensorToWrite> all;
    for (const auto& [name, entry] : roster_.entries()) {
      numbers_[name] = all.size();
      all.push_back({name, entry.dtype, {entry.shape.at, entry.shape.at + entry.shape.dims}});
    }
    // Every rank has the same list, and so the same error.
    layout_ = lay_out_file(all, known_as);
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
      Array x = permuted(tensor.array, tensor.order, site_);
      if (tensor.window.count == whole_box(x->layout).count) x = with_long_runs(x, site_);
      const bool is_owner = roster_.owns(claim_of(tensor));
      attempt.run([&] {
        sums[numbers_.at(tensor.name) + (is_owner ? 0 : count)] = write_piece(tensor, *x, is_owner ? &*file : nullptr);
      });
    }
    attempt.run([&] { file->finish(); });
    attempt.settle();
    return checked_totals(sums);
  }

 private:
  static Claim claim_of(const Outgoing& tensor) {
    return {tensor.name, tensor.array.get(), tensor.dtype, tensor.shape};
  }

  static std::vector<Claim> claims_of(const std::vector<Outgoing>& tensors) {
    std::vector<Claim> claims;
    claims.reserve(tensors.size());
    for (const Outgoing& tensor : tensors) claims.push_back(claim_of(tensor));
    return claims;
  }

  // Replicas share the work.
  Checksum write_piece(const Outgoing& tensor, const Node& x, const OutputFile* file) const {
    const Index size = size_of(tensor.dtype);
    const Index position = std::ssize(header()) + layout_.positions[numbers_.at(tensor.name)];
    const auto get = [&](Index first, Index count, std::byte* out) {
      x.rank().queue().download(x.data + first * x.element_size(), out, count * x.element_size());
    };
    Checksum sum = 0;
    const auto put = [&](Index first, Index count, const std::byte* in) {
      sum += checksum_of(in, size, first, count);
      if (file != nullptr) file->write(position + first * size, in, count * size);
    };
    const Copy loops = copy_between(x.box, tensor.window);
    const Range replica = replica_of(x);
    const Range share = share_of(loops.size(), replica.extent, replica.offset);
    stream_elements(loops, share.offset, share.offset + share.extent, {x.layout.dtype, x.box.count, get},
                    {tensor.dtype, put});
    return sum;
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
        const Arrangement& view = tensor.array->mesh;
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

  const Arrangement& mesh_;
  Site site_;
  std::vector<Outgoing> own_;
  Roster roster_;
  std::map<std::string, std::size_t> numbers_;
  FileLayout layout_;
};

// Collective: ranks that write one file must be given one path.
TYPESHARD_COLD inline void require_same(const Arrangement& mesh, const std::string& text, const char* what,
                                        const Site& site) {
  const Texts texts = gather_texts(mesh, text, site);
  if (texts.distinct.size() == 1) return;
  fail(site, {"every rank must give the same ", what, ", but one gave ", in_quotes(texts.distinct[0]), " and another ",
              in_quotes(texts.distinct[1])});
}

}  // namespace typeshard::detail
