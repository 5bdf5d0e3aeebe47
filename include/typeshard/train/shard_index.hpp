// Works out, from the names that each rank lists, which tensors a mesh holds and who answers for each.
#pragma once

#include <cstring>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "typeshard/train/optim/agreement.hpp"

namespace typeshard::detail {

// A tensor that this rank has a piece of, and what it is known as.
struct ShardEntry {
  std::string name;
  const TensorImpl* array = nullptr;
  DType dtype = DType::f32;
  Extents shape;
};

// Which of the members that hold the same piece this rank is.
inline Range replica_of(const TensorImpl& x) {
  const Mask axes = axes_of(x.layout, Placement::Kind::replicate);
  return {index_in_group(x.layout, axes, x.mesh.coordinate()), group_size(x.layout, axes)};
}

// Tensors may lie on any views within the mesh. Where several copies of a view list one name, as the stages of a
// pipeline do for a tied weight, they hold replicas, and the copy with the mesh's first such member owns the tensor.
class ShardIndex {
 public:
  struct Entry {
    DType dtype = DType::f32;
    Extents shape;
    // Of the view, and of the layout on it.
    Digest placement = 0;
    // In the launch.
    int first_rank = 0;
    // How many list it.
    Index ranks = 0;
  };
  using Entries = std::map<std::string, Entry>;

  // Collective. Lists that contradict each other are an error on every rank.
  TYPESHARD_COLD ShardIndex(const DeviceMesh& mesh, const std::vector<ShardEntry>& claims, const CallSite& site) {
    std::string own;
    for (const ShardEntry& claim : claims) write(own, claim);
    const Texts texts = gather_texts(mesh, std::move(own), site);
    together(mesh, site, [&] {
      std::vector<Entries> lists;
      std::vector<Index> listers(texts.distinct.size());
      std::vector<int> list_of_rank(mesh.order().size(), -1);
      for (Index member = 0; member < mesh.size(); ++member) {
        const std::size_t kind = texts.of_member[to_size(member)];
        const int rank = rank_of_member(mesh, member);
        list_of_rank[to_size(rank)] = static_cast<int>(kind);
        if (kind == lists.size()) merge(lists.emplace_back(read(texts.distinct[kind], rank)));
        ++listers[kind];
      }
      for (std::size_t kind = 0; kind < lists.size(); ++kind) {
        for (const auto& named : lists[kind]) entries_.at(named.first).ranks += listers[kind];
      }
      for (const ShardEntry& claim : claims) {
        if (&claim.array->rank() != &mesh.rank()) refuse_meshes(mesh, claim.array->mesh, site);
        require_peers(claim, lists, list_of_rank);
      }
    });
  }

  // Of all ranks.
  const Entries& entries() const { return entries_; }

  // Whether this rank is in the copy that owns the tensor.
  bool owns(const ShardEntry& claim) const {
    const Entry& entry = entries_.at(claim.name);
    const DeviceMesh& view = claim.array->mesh;
    return view.copy_of_rank(entry.first_rank) == view.copy_of_rank(view.rank().index());
  }

  // Whether ranks outside the tensor's own mesh list its name too.
  bool has_copies(const ShardEntry& claim) const { return entries_.at(claim.name).ranks > claim.array->mesh.size(); }

 private:
  static constexpr std::size_t words = 4 + max_dims;

  static Digest placement_of(const ShardEntry& claim) {
    return mix_layout(claim.array->mesh.digest(), claim.array->layout);
  }

  static void write(std::string& out, const ShardEntry& claim) {
    Index record[words] = {static_cast<Index>(claim.name.size()), static_cast<Index>(placement_of(claim)),
                           static_cast<Index>(claim.dtype), claim.shape.dims};
    for (int d = 0; d < claim.shape.dims; ++d) record[4 + d] = claim.shape.at[d];
    out.append(reinterpret_cast<const char*>(record), sizeof record).append(claim.name);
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

  static void require_peers(const ShardEntry& claim, const std::vector<Entries>& lists,
                            const std::vector<int>& list_of_rank) {
    const DeviceMesh& view = claim.array->mesh;
    for (Index member = 0, checked = -1; member < view.size(); ++member) {
      const int peer = rank_of_member(view, member);
      const int kind = list_of_rank[to_size(peer)];
      if (kind < 0) {
        fail({"'", claim.name, "' lies on mesh ", view.describe(), ", but rank ", peer,
              " is not in the mesh that was given; pass the whole mesh"});
      }
      if (std::exchange(checked, kind) == kind) continue;
      const auto found = lists[to_size(kind)].find(claim.name);
      const bool is_listed = found != lists[to_size(kind)].end();
      if (is_listed && found->second.placement == placement_of(claim)) continue;
      fail({"every rank of a tensor's mesh must list it alike: '", claim.name, "' lies on mesh ", view.describe(),
            ", but rank ", peer, is_listed ? " places it differently" : " does not list it"});
    }
  }

  Entries entries_;
};

}  // namespace typeshard::detail
