// Builds each collective from steps within hosts and steps across them, so that a link carries no byte twice.
#pragma once

#include <cstddef>
#include <vector>

#include "typeshard/comm/mpi/folds.hpp"
#include "typeshard/comm/mpi/network.hpp"
#include "typeshard/comm/mpi/node_groups.hpp"
#include "typeshard/comm/mpi/shared_memory.hpp"

namespace typeshard::detail::mpi {

class Collectives {
 public:
  Collectives(SharedMemory& shared, Network& network) : shared_(shared), network_(network), crews_(shared.segment()) {}

  void run(const Call& call) {
    const Transfer& transfer = *call.transfer;
    const NodeGroups& hosts = crews_.by_host(transfer);
    // Within one host, the first round of data checks this.
    if (hosts.count() > 1) network_.agree(call, hosts.all);
    if (reduces(transfer.kind)) {
      reduce(call, hosts);
    } else if (transfer.kind == Collective::all_gather) {
      portions_.clear();
      for (std::size_t m = 0; m < transfer.members.size(); ++m) portions_.push_back(incoming(transfer, m));
      gather(call, hosts, Side::source);
    } else {
      exchange(call, hosts);
    }
  }

 private:
  // Up to here, summing everything on every rank costs less than a second round.
  static constexpr Index single_hop_bytes = 16384;
  static constexpr std::size_t remembered_transfers = 64;

  struct Remembered {
    Digest key = 0;
    std::vector<Portion> portions;
  };

  static Portion incoming(const Transfer& transfer, std::size_t m) {
    const Members& members = transfer.members;
    return members.is_computed() ? all_of(members[m].incoming) : all_of(members.stored(m).incoming);
  }

  // Gives every member all of `portions_`. Ours lies on `side`.
  void gather(const Call& call, const NodeGroups& hosts, Side side) {
    const Portion& own = portions_[hosts.all.self];
    const std::vector<std::size_t>& neighbours = hosts.members[hosts.own];
    routes_.reset(neighbours.size(), true);
    routes_.common.add(own, side);
    for (std::size_t i = 0; i < neighbours.size(); ++i) {
      if (i != hosts.local.self) routes_.in[i].add(portions_[neighbours[i]], Side::result);
    }
    const bool is_placed = side == Side::result;
    shared_.exchange(call, hosts.local, routes_, is_placed ? call.result : call.source,
                     is_placed ? nullptr : &own.loops);
    if (hosts.count() > 1) gather_across(call, hosts);
  }

  // Each rail gathers its share of every host's portions, and then hands that to its neighbours.
  [[gnu::noinline]] void gather_across(const Call& call, const NodeGroups& hosts) {
    const std::size_t own_rail = hosts.local.self;
    if (own_rail < hosts.rails) {
      routes_.reset(hosts.count(), true);
      Index longest = 0;
      for (std::size_t m = 0; m < portions_.size(); ++m) {
        if (hosts.place_of[m] % hosts.rails != own_rail) continue;
        Stream& stream = hosts.crew_of[m] == hosts.own ? routes_.common : routes_.in[hosts.crew_of[m]];
        stream.add(portions_[m], Side::result);
        longest = max(longest, stream.left());
      }
      network_.exchange(call, hosts.rail, routes_, call.result, longest);
    }
    routes_.reset(hosts.local.size(), true);
    for (std::size_t m = 0; m < portions_.size(); ++m) {
      if (hosts.crew_of[m] == hosts.own) continue;
      const std::size_t rail = hosts.place_of[m] % hosts.rails;
      (rail == own_rail ? routes_.common : routes_.in[rail]).add(portions_[m], Side::result);
    }
    shared_.exchange(call, hosts.local, routes_, call.result, nullptr);
  }

  // What each member needs of our source. Intersecting the boxes again would be a tenth of a small collective.
  const std::vector<Portion>& outgoing(const Transfer& transfer) {
    const Digest key = mix_index(mix(transfer.signature, transfer.group), static_cast<Index>(transfer.kind));
    Remembered& entry = transfer.is_ragged() ? ragged_ : recent_[key % remembered_transfers];
    if (entry.key == key) return entry.portions;
    entry.portions.clear();
    for (const Member& member : transfer.members) {
      entry.portions.push_back(all_of(transfer.is_ragged() ? dense_copy(member.sent.extent, member.sent.offset, 0)
                                                           : copy_between(transfer.own().held, member.needed)));
    }
    entry.key = key;
    return entry.portions;
  }

  void exchange(const Call& call, const NodeGroups& hosts) {
    const Transfer& transfer = *call.transfer;
    const std::vector<std::size_t>& neighbours = hosts.members[hosts.own];
    routes_.reset(neighbours.size(), false);
    for (std::size_t i = 0; i < neighbours.size(); ++i) {
      if (i == hosts.local.self) continue;
      routes_.out[i].add(outgoing(transfer)[neighbours[i]], Side::source);
      routes_.in[i].add(incoming(transfer, neighbours[i]), Side::result);
    }
    shared_.exchange(call, hosts.local, routes_, call.source, &transfer.own().incoming);
    if (hosts.count() > 1) exchange_across(call, hosts);
  }

  // The first member of its host that needs the same box, and receives it for all of those.
  static std::size_t receiver_for(const Transfer& transfer, const NodeGroups& hosts, std::size_t member) {
    if (transfer.kind == Collective::all_to_all) return member;
    const Box needed = transfer.members[member].needed;
    for (const std::size_t other : hosts.members[hosts.crew_of[member]]) {
      if (coincide(transfer.members[other].needed, needed)) return other;
    }
    return member;
  }

  [[gnu::noinline]] void exchange_across(const Call& call, const NodeGroups& hosts) {
    const Transfer& transfer = *call.transfer;
    const std::size_t receiver = receiver_for(transfer, hosts, hosts.all.self);
    routes_.reset(hosts.all.size(), false);
    for (std::size_t m = 0; m < hosts.all.size(); ++m) {
      if (hosts.crew_of[m] == hosts.own) continue;
      const Portion& out = outgoing(transfer)[m];
      if (out.range.extent > 0 && receiver_for(transfer, hosts, m) == m) routes_.out[m].add(out, Side::source);
      if (receiver == hosts.all.self) routes_.in[m].add(incoming(transfer, m), Side::result);
    }
    network_.exchange(call, hosts.all, routes_, call.source, largest_overlap(transfer));
    if (transfer.kind == Collective::all_to_all) return;

    int sharers = 0;
    for (const std::size_t m : hosts.members[hosts.own]) {
      sharers += coincide(transfer.members[m].needed, transfer.own().needed) ? 1 : 0;
    }
    routes_.reset(hosts.local.size(), true);
    Stream& stream = receiver == hosts.all.self ? routes_.common : routes_.in[hosts.place_of[receiver]];
    for (std::size_t m = 0; m < hosts.all.size() && sharers > 1; ++m) {
      if (hosts.crew_of[m] != hosts.own) stream.add(incoming(transfer, m), Side::result);
    }
    shared_.exchange(call, hosts.local, routes_, call.result, nullptr);
  }

  // Each element is summed by one rank, or by all in the same order, so replicas get the same bits. MPI's own
  // reductions promise neither that nor fp32 for 16-bit terms, and their maximum loses NaNs.
  void reduce(const Call& call, const NodeGroups& hosts) {
    const Transfer& transfer = *call.transfer;
    const NodeGroups& crews = crews_.for_sums(transfer);
    const Portion whole = all_of(transfer.own().incoming);
    const auto members = static_cast<Index>(crews.all.size());
    const Index size = transfer.element_size;
    const bool to_all = transfer.kind == Collective::all_reduce;
    if (to_all && crews.count() == 1 && (members == 2 || whole.range.extent * size <= single_hop_bytes / members)) {
      routes_.reset(crews.all.size(), true);
      routes_.common.add(whole, Side::source);
      routes_.out[crews.all.self].add(whole, Side::source);
      return shared_.reduce(call, crews.all, routes_, {call.combine, size}, call.result);
    }

    if (to_all) {
      portions_.clear();
      for (Index m = 0; m < members; ++m) portions_.push_back({whole.loops, piece_of(whole.range, members, m)});
    } else {
      portions_ = outgoing(transfer);
    }
    std::byte* result = call.result + portions_[crews.all.self].range.offset * size;
    if (crews.count() == 1) {
      routes_.reset(portions_.size(), false);
      for (std::size_t m = 0; m < portions_.size(); ++m) routes_.out[m].add(portions_[m], Side::source);
      shared_.reduce(call, crews.all, routes_, {call.combine, size}, result);
    } else {
      // Nothing has been checked yet if all are on one host, and a member that disagrees would be waiting there.
      if (hosts.count() == 1) {
        routes_.reset(hosts.all.size(), true);
        shared_.exchange(call, hosts.all, routes_, nullptr, nullptr);
      }
      reduce_across(call, crews, result);
    }
    if (to_all) gather(call, hosts, Side::result);
  }

  // Sums each member's portion into its `result`, a slice at a time: its agent in every crew sums that crew's terms,
  // and it sums what the agents send.
  [[gnu::noinline]] void reduce_across(const Call& call, const NodeGroups& crews, std::byte* result) {
    const Folds folds = folds_of(call, crews);
    const Index wide = folds.within.result_size;
    const std::size_t self = crews.all.self;
    const Index lane = network_.lane(crews.count() * ((crews.largest + crews.rails - 1) / crews.rails), wide);
    Index longest = 0;
    for (const Portion& portion : portions_) longest = max(longest, portion.range.extent);
    terms_.resize(crews.count());
    for (Index first = 0; first < longest; first += lane) {
      const auto slice_of = [&](std::size_t member) {
        const Range& range = portions_[member].range;
        return Portion{portions_[member].loops, {range.offset + first, max(min(lane, range.extent - first), 0)}};
      };
      const Index count = slice_of(self).range.extent;
      routes_.reset(crews.local.size(), false);
      network_.out().clear();
      network_.in().clear();
      for (std::size_t m = 0; m < portions_.size(); ++m) {
        const Portion slice = slice_of(m);
        const std::size_t agent = crews.agent_in(crews.own, m);
        routes_.out[crews.place_of[agent]].add(slice, Side::source);
        network_.out().add(agent == self ? slice.range.extent * wide : 0);
        network_.in().add(crews.agent_in(crews.crew_of[m], self) == m ? count * wide : 0);
      }
      shared_.reduce(call, crews.local, routes_, folds.within, network_.out().at(0));
      network_.all_to_all(call, crews.all);
      if (count == 0) continue;
      for (std::size_t crew = 0; crew < crews.count(); ++crew) {
        terms_[crew] = network_.in().at(crews.agent_in(crew, self));
      }
      folds.across(result + first * call.transfer->element_size, terms_.data(), static_cast<int>(crews.count()), 0,
                   count);
    }
  }

  SharedMemory& shared_;
  Network& network_;
  NodeGroupCache crews_;
  Routes routes_;
  Remembered recent_[remembered_transfers];
  Remembered ragged_;
  // By member: what it contributes to a gather, or what it sums.
  std::vector<Portion> portions_;
  std::vector<const std::byte*> terms_;
};

}  // namespace typeshard::detail::mpi
