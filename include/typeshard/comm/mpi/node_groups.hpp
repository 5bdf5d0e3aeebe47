// Divides the members of a collective into crews that share a host.
#pragma once

#include <cstddef>
#include <map>
#include <utility>
#include <vector>

#include "typeshard/comm/mpi/segment.hpp"
#include "typeshard/comm/transport.hpp"

namespace typeshard::detail::mpi {

// Some ranks of the launch, this one among them.
struct ProcessGroup {
  std::vector<int> ranks;
  std::size_t self = 0;

  std::size_t size() const { return ranks.size(); }
};

// Members are indices into a transfer's list. NodeGroups go by their first member, and each is in member order.
struct NodeGroups {
  // Members with equal labels are a crew.
  TYPESHARD_COLD NodeGroups(const Transfer& transfer, const std::vector<int>& labels) {
    std::map<int, std::size_t> numbers;
    for (std::size_t m = 0; m < labels.size(); ++m) {
      const std::size_t crew = numbers.emplace(labels[m], numbers.size()).first->second;
      members.resize(numbers.size());
      crew_of.push_back(crew);
      place_of.push_back(members[crew].size());
      members[crew].push_back(m);
      all.ranks.push_back(transfer.members.rank(m));
    }
    all.self = to_size(transfer.self);
    own = crew_of[all.self];
    local.self = place_of[all.self];
    for (const std::size_t m : members[own]) local.ranks.push_back(all.ranks[m]);
    rails = labels.size();
    for (const auto& crew : members) {
      rails = crew.size() < rails ? crew.size() : rails;
      largest = crew.size() > largest ? crew.size() : largest;
    }
    if (local.self >= rails) return;
    for (const auto& crew : members) rail.ranks.push_back(all.ranks[crew[local.self]]);
    rail.self = own;
  }

  std::size_t count() const { return members.size(); }

  // The member of `crew` that works for `member`. NodeGroups of equal size spread that work evenly.
  std::size_t agent_in(std::size_t crew, std::size_t member) const {
    return members[crew][place_of[member] % members[crew].size()];
  }

  std::vector<std::vector<std::size_t>> members;
  std::vector<std::size_t> crew_of;
  std::vector<std::size_t> place_of;
  std::size_t own = 0;
  std::size_t largest = 0;
  // A rail joins the members that have the same place in every crew, so the smallest crew sets their number.
  std::size_t rails = 0;
  ProcessGroup all;
  ProcessGroup local;
  // Empty if this rank is on none.
  ProcessGroup rail;
};

class NodeGroupCache {
 public:
  explicit NodeGroupCache(const Segment& segment) : segment_(segment) {}

  const NodeGroups& by_host(const Transfer& transfer) {
    const auto known = crews_.find(transfer.group);
    return known != crews_.end() ? known->second : add(transfer.group, transfer, host_labels(transfer));
  }

  // NodeGroups decide where a sum has its parentheses. Groups that sum the same terms must get the same bits however
  // they lie on the hosts, so two members are in one crew only if they share a host in all of those groups.
  const NodeGroups& for_sums(const Transfer& transfer) {
    if (transfer.order == nullptr || to_size(segment_.ranks_on_host()) == transfer.order->size()) {
      return by_host(transfer);
    }
    const Mask replicas = axes_of(transfer.from, Placement::Kind::replicate);
    const Digest key = mix(mix(transfer.group, transfer.mesh), Digest{replicas} << 32U | transfer.axes);
    const auto known = crews_.find(key);
    return known != crews_.end() ? known->second : add(key, transfer, common_labels(transfer, replicas));
  }

 private:
  TYPESHARD_COLD const NodeGroups& add(Digest key, const Transfer& transfer, const std::vector<int>& labels) {
    return crews_.try_emplace(key, transfer, labels).first->second;
  }

  TYPESHARD_COLD std::vector<int> host_labels(const Transfer& transfer) const {
    std::vector<int> labels(transfer.members.size());
    for (std::size_t m = 0; m < labels.size(); ++m) labels[m] = segment_.host_of(transfer.members.rank(m));
    return labels;
  }

  TYPESHARD_COLD std::vector<int> common_labels(const Transfer& transfer, Mask replicas) const {
    const std::vector<int>& order = *transfer.order;
    const Layout& grid = transfer.from;
    const Index size = group_size(grid, ~Mask{0});
    Index position = 0;
    while (order[to_size(position)] != transfer.own().rank) ++position;
    const Coordinate own = coordinate_of(grid.size, grid.axes, position % size);
    std::vector<int> labels(transfer.members.size());
    for (Index copy = 0; copy < static_cast<Index>(order.size()); copy += size) {
      for (Index replica = 0; replica < group_size(grid, replicas); ++replica) {
        const Coordinate twin = group_member(grid, replicas, own, replica);
        std::map<std::pair<int, int>, int> finer;
        for (std::size_t m = 0; m < labels.size(); ++m) {
          const Coordinate at = group_member(grid, transfer.axes, twin, static_cast<Index>(m));
          const int host = segment_.host_of(order[to_size(copy + index_in_group(grid, ~Mask{0}, at))]);
          labels[m] = finer.emplace(std::pair(labels[m], host), static_cast<int>(finer.size())).first->second;
        }
      }
    }
    return labels;
  }

  const Segment& segment_;
  std::map<Digest, NodeGroups> crews_;
};

}  // namespace typeshard::detail::mpi
