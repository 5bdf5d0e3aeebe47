// Divides the members of a collective into node groups, each on one host.
#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <utility>
#include <vector>

#include "typeshard/comm/mpi/segment.hpp"
#include "typeshard/comm/transport.hpp"

namespace typeshard::detail::mpi {

// Global ranks, and this rank's index among them.
struct ProcessGroup {
  std::vector<int> ranks;
  std::size_t self = 0;

  std::size_t size() const { return ranks.size(); }
};

// Members are indices into a transfer's list. Node groups are ordered by first member, and each is in member order.
struct NodeGroups {
  // Members with equal labels form a node group.
  TYPESHARD_COLD NodeGroups(const Transfer& transfer, const std::vector<int>& labels) {
    std::map<int, std::size_t> numbers;
    for (std::size_t m = 0; m < labels.size(); ++m) {
      const std::size_t node = numbers.emplace(labels[m], numbers.size()).first->second;
      members.resize(numbers.size());
      node_of.push_back(node);
      local_rank_of.push_back(members[node].size());
      members[node].push_back(m);
      all.ranks.push_back(transfer.members.rank(m));
    }
    all.self = to_size(transfer.self);
    own = node_of[all.self];
    local.self = local_rank_of[all.self];
    for (const std::size_t m : members[own]) local.ranks.push_back(all.ranks[m]);
    rails = labels.size();
    for (const auto& node : members) {
      rails = std::min(rails, node.size());
      largest = std::max(largest, node.size());
    }
    if (local.self >= rails) return;
    for (const auto& node : members) rail.ranks.push_back(all.ranks[node[local.self]]);
    rail.self = own;
  }

  std::size_t count() const { return members.size(); }

  // The member of node group `node` that reduces on behalf of `member`. Equal-sized groups spread that work evenly.
  std::size_t proxy_in(std::size_t node, std::size_t member) const {
    return members[node][local_rank_of[member] % members[node].size()];
  }

  std::vector<std::vector<std::size_t>> members;
  std::vector<std::size_t> node_of;
  std::vector<std::size_t> local_rank_of;
  std::size_t own = 0;
  std::size_t largest = 0;
  // A rail joins the members with the same local rank in every node group, so the smallest group sets their number.
  std::size_t rails = 0;
  ProcessGroup all;
  ProcessGroup local;
  // Empty if this rank is on no rail.
  ProcessGroup rail;
};

class NodeGroupCache {
 public:
  explicit NodeGroupCache(const Segment& segment) : segment_(segment) {}

  const NodeGroups& by_host(const Transfer& transfer) {
    const auto known = node_groups_.find(transfer.group);
    return known != node_groups_.end() ? known->second : add(transfer.group, transfer, host_labels(transfer));
  }

  // Node groups decide the order of summation. Process groups that sum the same terms must get the same bits however
  // they lie on the hosts, so two members share a node group only if they share a host in all those process groups.
  const NodeGroups& for_sums(const Transfer& transfer) {
    if (transfer.order == nullptr || to_size(segment_.ranks_on_host()) == transfer.order->size()) {
      return by_host(transfer);
    }
    const Mask replicas = axes_of(transfer.from, Placement::Kind::replicate);
    const Digest key = mix(mix(transfer.group, transfer.mesh), Digest{replicas} << 32U | transfer.axes);
    const auto known = node_groups_.find(key);
    return known != node_groups_.end() ? known->second : add(key, transfer, common_labels(transfer, replicas));
  }

 private:
  TYPESHARD_COLD const NodeGroups& add(Digest key, const Transfer& transfer, const std::vector<int>& labels) {
    return node_groups_.try_emplace(key, transfer, labels).first->second;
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
    const Index position = std::ranges::find(order, transfer.own().rank) - order.begin();
    const Coordinate own = coordinate_of(grid.size, grid.axes, position % size);
    std::vector<int> labels(transfer.members.size());
    for (Index copy = 0; copy < static_cast<Index>(order.size()); copy += size) {
      for (Index replica = 0; replica < group_size(grid, replicas); ++replica) {
        const Coordinate replica_at = group_member(grid, replicas, own, replica);
        std::map<std::pair<int, int>, int> finer;
        for (std::size_t m = 0; m < labels.size(); ++m) {
          const Coordinate at = group_member(grid, transfer.axes, replica_at, static_cast<Index>(m));
          const int host = segment_.host_of(order[to_size(copy + index_in_group(grid, ~Mask{0}, at))]);
          labels[m] = finer.emplace(std::pair(labels[m], host), static_cast<int>(finer.size())).first->second;
        }
      }
    }
    return labels;
  }

  const Segment& segment_;
  std::map<Digest, NodeGroups> node_groups_;
};

}  // namespace typeshard::detail::mpi
