// ShardIndex: from the names that each rank lists, finds which tensors a mesh holds and which submesh owns each.
#pragma once

#include <cstring>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "typeshard/runtime/host_collectives.hpp"

namespace typeshard::detail {

// A named tensor of which this rank has a piece.
struct ShardEntry {
  std::string name;
  const TensorImpl* array = nullptr;
  DType dtype = DType::f32;
  Extents shape;
};

// This rank's index (`offset`) among the ranks that hold the same piece of x, and their number (`extent`).
inline Range replica_of(const TensorImpl& x) {
  const Mask axes = axes_of(x.layout, Placement::Kind::replicate);
  return {index_in_group(x.layout, axes, x.mesh.coordinate()), group_size(x.layout, axes)};
}

// Tensors may be on any views of the mesh. If several submeshes list one name, as pipeline stages do for a tied weight,
// they hold replicas, and the submesh of the first rank that lists the name owns the tensor.
class ShardIndex {
 public:
  struct Entry {
    DType dtype = DType::f32;
    Extents shape;
    // Digest of the tensor's mesh and layout.
    Digest placement = 0;
    // The global rank of the first rank that lists the name.
    int first_rank = 0;
    // The number of ranks that list the name.
    Index ranks = 0;
  };
  using Entries = std::map<std::string, Entry>;

  // Collective. Lists that contradict each other are an error on every rank.
  TYPESHARD_COLD ShardIndex(const DeviceMesh& mesh, const std::vector<ShardEntry>& shards, const CallSite& site) {
    std::string own;
    for (const ShardEntry& shard : shards) write(own, shard);
    const GatheredStrings texts = all_gather_strings(mesh, std::move(own), site);
    together(mesh, site, [&] {
      std::vector<Entries> lists;
      std::vector<Index> listers(texts.distinct.size());
      std::vector<int> list_of_rank(mesh.order().size(), -1);
      for (Index member = 0; member < mesh.size(); ++member) {
        const std::size_t kind = texts.of_member[to_size(member)];
        const int rank = global_rank(mesh, member);
        list_of_rank[to_size(rank)] = static_cast<int>(kind);
        if (kind == lists.size()) merge(lists.emplace_back(read(texts.distinct[kind], rank)));
        ++listers[kind];
      }
      for (std::size_t kind = 0; kind < lists.size(); ++kind) {
        for (const auto& named : lists[kind]) entries_.at(named.first).ranks += listers[kind];
      }
      for (const ShardEntry& shard : shards) {
        if (&shard.array->rank() != &mesh.rank()) refuse_meshes(mesh, shard.array->mesh, site);
        require_peers(shard, lists, list_of_rank);
      }
    });
  }

  // The tensors of all ranks.
  const Entries& entries() const { return entries_; }

  // Whether this rank is in the submesh that owns the tensor.
  bool owns(const ShardEntry& shard) const {
    const Entry& entry = entries_.at(shard.name);
    const DeviceMesh& view = shard.array->mesh;
    return view.copy_of_rank(entry.first_rank) == view.copy_of_rank(view.rank().index());
  }

  // Whether ranks outside the tensor's own mesh list its name too.
  bool has_copies(const ShardEntry& shard) const { return entries_.at(shard.name).ranks > shard.array->mesh.size(); }

 private:
  static constexpr std::size_t words = 4 + max_dims;

  static Digest placement_of(const ShardEntry& shard) {
    return mix_layout(shard.array->mesh.digest(), shard.array->layout);
  }

  static void write(std::string& out, const ShardEntry& shard) {
    Index record[words] = {static_cast<Index>(shard.name.size()), static_cast<Index>(placement_of(shard)),
                           static_cast<Index>(shard.dtype), shard.shape.dims};
    for (int d = 0; d < shard.shape.dims; ++d) record[4 + d] = shard.shape.at[d];
    out.append(reinterpret_cast<const char*>(record), sizeof record).append(shard.name);
  }

  static Entries read(const std::string& text, int rank) {
    Entries list;
    for (std::size_t at = 0; at < text.size();) {
      Index record[words];
      std::memcpy(record, &text[at], sizeof record);
      const std::string name = text.substr(at + sizeof record, to_size(record[0]));
      at += sizeof record + name.size();
      Entry entry{static_cast<DType>(record[2]), {static_cast<int>(record[3])}, static_cast<Digest>(record[1]), rank};
      for (int d = 0; d < max_dims; ++d) entry.shape.at[d] = record[4 + d];
      if (!list.emplace(name, entry).second) fail({"rank ", rank, " lists two tensors as '", name, "'"});
    }
    return list;
  }

  static std::string describe(const Entry& entry) {
    return join({name_of(entry.dtype), describe_extents(entry.shape.at, entry.shape.dims)});
  }

  void merge(const Entries& list) {
    for (const auto& [name, entry] : list) {
      const Entry& first = entries_.emplace(name, entry).first->second;
      if (describe(first) == describe(entry)) continue;
      fail({"ranks list different tensors under one name: '", name, "' is ", describe(first), " on rank ",
            first.first_rank, " and ", describe(entry), " on rank ", entry.first_rank,
            "; stages list their layers under their names in the whole model, and share a name only to tie it"});
    }
  }

  static void require_peers(const ShardEntry& shard, const std::vector<Entries>& lists,
                            const std::vector<int>& list_of_rank) {
    const DeviceMesh& view = shard.array->mesh;
    for (Index member = 0, checked = -1; member < view.size(); ++member) {
      const int peer = global_rank(view, member);
      const int kind = list_of_rank[to_size(peer)];
      if (kind < 0) {
        fail({"'", shard.name, "' lies on mesh ", view.describe(), ", but rank ", peer,
              " is not in the mesh that was given; pass the whole mesh"});
      }
      if (std::exchange(checked, kind) == kind) continue;
      const auto found = lists[to_size(kind)].find(shard.name);
      const bool is_listed = found != lists[to_size(kind)].end();
      if (is_listed && found->second.placement == placement_of(shard)) continue;
      fail({"every rank of a tensor's mesh must list it alike: '", shard.name, "' lies on mesh ", view.describe(),
            ", but rank ", peer, is_listed ? " places it differently" : " does not list it"});
    }
  }

  Entries entries_;
};

}  // namespace typeshard::detail
