// Hierarchical collectives: steps within hosts and steps across them, so that no byte crosses a link twice.
#pragma once

#include <cstddef>
#include <vector>

#include "typeshard/backend/cpu/fold.hpp"
#include "typeshard/comm/mpi/network.hpp"
#include "typeshard/comm/mpi/node_groups.hpp"
#include "typeshard/comm/mpi/shared_memory.hpp"

namespace typeshard::detail::mpi {

template <Floating To, Floating From>
struct SumAs {
  template <int Bytes>
  TYPESHARD_INLINE static void run(To* result, const std::byte* const* terms, int parts, Index first, Index count) {
    constexpr int w = cpu::width<Bytes, float>;
    for (Index i = 0; i < count; i += w) {
      auto total = cpu::load_next<w>(reinterpret_cast<const From*>(terms[0]) + first + i, count - i);
      for (int part = 1; part < parts; ++part) {
        total += cpu::load_next<w>(reinterpret_cast<const From*>(terms[part]) + first + i, count - i);
      }
      cpu::store_next<w>(result + i, count - i, total);
    }
  }

  // A `Combine` that also takes a single term.
  static void combine(std::byte* result, const std::byte* const* terms, int parts, Index first, Index count) {
    cpu::dispatch<SumAs>(reinterpret_cast<To*>(result), terms, parts, first, count);
  }
};

struct TwoLevelReduction {
  LocalReduction within;
  Combine across;
};

// A node group's sum of 16-bit terms is sent as fp32, so that the total is rounded once. Single terms are not widened.
inline TwoLevelReduction two_level_reduction(const Call& call, const NodeGroups& nodes) {
  const Layout& from = call.transfer->from;
  const Index size = call.transfer->element_size;
  if (!is_half(from.dtype) || reduction_of(from) != Reduction::sum || nodes.largest == 1) {
    return {{nodes.local.size() > 1 ? call.combine : nullptr, size}, call.combine};
  }
  if (from.dtype == DType::bf16) return {{SumAs<float, bf16>::combine, 4}, SumAs<bf16, float>::combine};
  return {{SumAs<float, f16>::combine, 4}, SumAs<f16, float>::combine};
}

class Collectives {
 public:
  Collectives(SharedMemory& shared, Network& network)
      : shared_(shared), network_(network), node_groups_(shared.segment()) {}

  void run(const Call& call) {
    const Transfer& transfer = *call.transfer;
    if (transfer.message_list) return exchange_messages(call);
    const NodeGroups& hosts = node_groups_.by_host(transfer);
    // On a single host, the first shared-memory round checks agreement. A later chunk's votes would wait behind the
    // data of the one before, and the two directions of a link would take turns.
    if (hosts.count() > 1 && !transfer.continues) network_.agree(call, hosts.all);
    if (reduces(transfer.kind)) {
      reduce(call, hosts);
    } else if (transfer.kind == Collective::all_gather) {
      portions_.clear();
      for (std::size_t m = 0; m < transfer.members.size(); ++m) portions_.push_back(incoming(call, m));
      gather(call, hosts, Side::source);
    } else {
      exchange(call, hosts);
    }
  }

 private:
  // Up to this size, summing everything on every rank costs less than a second round.
  static constexpr Index single_hop_bytes = 16384;
  static constexpr std::size_t cached_transfers = 64;

  struct CachedPortions {
    Digest key = 0;
    std::vector<Portion> portions;
  };

  static Portion incoming(const Call& call, std::size_t m) {
    const Members& members = call.transfer->members;
    if (!call.is_strided() && !members.is_computed()) return all_of(members.stored(m).incoming);
    return all_of(m == to_size(call.transfer->self) ? call.local_copy() : call.incoming(members[m]));
  }

  // First with the neighbours on this host, and then with the others.
  [[gnu::noinline]] void exchange_messages(const Call& call) {
    const Transfer& transfer = *call.transfer;
    const Messages& messages = *transfer.messages();
    const auto self = to_size(transfer.self);
    for (const auto& [member, copy] : messages.receives) {
      if (member == self) cpu::copy_on_team(copy, transfer.element_size, call.source, call.result);
    }
    const Segment& segment = shared_.segment();
    for (const bool on_host : {true, false}) {
      neighbors_.ranks.clear();
      routes_.reset(transfer.members.size(), false);
      const Messages::Message* send = messages.sends.begin();
      const Messages::Message* receive = messages.receives.begin();
      for (std::size_t m = 0; m < transfer.members.size(); ++m) {
        const int rank = transfer.members.rank(m);
        const bool is_peer = m != self && (segment.host_of(rank) == segment.host_of(transfer.own().rank)) == on_host;
        const std::size_t i = neighbors_.size();
        for (; send != messages.sends.end() && send->member == m; ++send) {
          if (is_peer) routes_.out[i].add(all_of(send->copy), Side::source);
        }
        for (; receive != messages.receives.end() && receive->member == m; ++receive) {
          if (is_peer) routes_.in[i].add(all_of(receive->copy), Side::result);
        }
        if (m == self) neighbors_.self = i;
        if (m == self || is_peer) neighbors_.ranks.push_back(rank);
      }
      const std::size_t found = neighbors_.size();
      if (found > 1 && on_host) shared_.exchange(call, neighbors_, routes_, Side::source, nullptr);
      if (found > 1 && !on_host) network_.exchange_with_neighbors(call, neighbors_, routes_);
      if (found == transfer.members.size()) return;
    }
  }

  // All-gathers `portions_`. This rank's portion is in the buffer that `side` names.
  void gather(const Call& call, const NodeGroups& hosts, Side side) {
    const Portion& own = portions_[hosts.all.self];
    const std::vector<std::size_t>& local_members = hosts.members[hosts.own];
    routes_.reset(local_members.size(), true);
    routes_.members = &local_members;
    routes_.common.add(own, side);
    for (std::size_t i = 0; i < local_members.size(); ++i) {
      if (i != hosts.local.self) routes_.in[i].add(portions_[local_members[i]], Side::result);
    }
    shared_.exchange(call, hosts.local, routes_, side, side == Side::result ? nullptr : &own.loops);
    if (hosts.count() > 1) gather_across(call, hosts);
  }

  // Each rail gathers its share of every host's portions, and then broadcasts that within its host.
  [[gnu::noinline]] void gather_across(const Call& call, const NodeGroups& hosts) {
    const std::size_t own_rail = hosts.local.self;
    if (own_rail < hosts.rails) {
      routes_.reset(hosts.count(), true);
      Index longest = 0;
      for (std::size_t m = 0; m < portions_.size(); ++m) {
        if (hosts.local_rank_of[m] % hosts.rails != own_rail) continue;
        ElementStream& stream = hosts.node_of[m] == hosts.own ? routes_.common : routes_.in[hosts.node_of[m]];
        stream.add(portions_[m], Side::result);
        longest = max(longest, stream.left());
      }
      network_.exchange(call, hosts.rail, routes_, call.result, longest);
    }
    routes_.reset(hosts.local.size(), true);
    for (std::size_t m = 0; m < portions_.size(); ++m) {
      if (hosts.node_of[m] == hosts.own) continue;
      const std::size_t rail = hosts.local_rank_of[m] % hosts.rails;
      (rail == own_rail ? routes_.common : routes_.in[rail]).add(portions_[m], Side::result);
    }
    shared_.exchange(call, hosts.local, routes_, Side::result, nullptr);
  }

  // What each member needs of our source. Cached, since intersecting the boxes costs a tenth of a small collective.
  const std::vector<Portion>& outgoing(const Call& call) {
    const Transfer& transfer = *call.transfer;
    const Strides* strides = call.source_strides;
    const Digest key = mix_bytes(transfer.cache_key(), strides, strides != nullptr ? sizeof *strides : 0);
    CachedPortions& entry = transfer.is_ragged() ? ragged_ : recent_[key % cached_transfers];
    if (entry.key == key) return entry.portions;
    entry.portions.clear();
    for (const Member& member : transfer.members) {
      entry.portions.push_back(all_of(transfer.is_ragged()
                                          ? dense_copy(member.sent.extent, member.sent.offset, 0)
                                          : copy_between(transfer.own().held, member.needed, strides)));
    }
    entry.key = key;
    return entry.portions;
  }

  void exchange(const Call& call, const NodeGroups& hosts) {
    const std::vector<std::size_t>& local_members = hosts.members[hosts.own];
    routes_.reset(local_members.size(), false);
    routes_.members = &local_members;
    for (std::size_t i = 0; i < local_members.size(); ++i) {
      if (i == hosts.local.self) continue;
      routes_.out[i].add(outgoing(call)[local_members[i]], Side::source);
      routes_.in[i].add(incoming(call, local_members[i]), Side::result);
    }
    const Copy own = call.local_copy();
    shared_.exchange(call, hosts.local, routes_, Side::source, &own);
    if (hosts.count() > 1) exchange_across(call, hosts);
  }

  // The first member on `member`'s host that needs the same box. It receives the box for all that do.
  static std::size_t receiver_for(const Transfer& transfer, const NodeGroups& hosts, std::size_t member) {
    if (transfer.kind == Collective::all_to_all) return member;
    const Box needed = transfer.members[member].needed;
    for (const std::size_t other : hosts.members[hosts.node_of[member]]) {
      if (coincide(transfer.members[other].needed, needed)) return other;
    }
    return member;
  }

  [[gnu::noinline]] void exchange_across(const Call& call, const NodeGroups& hosts) {
    const Transfer& transfer = *call.transfer;
    const std::size_t receiver = receiver_for(transfer, hosts, hosts.all.self);
    routes_.reset(hosts.all.size(), false);
    for (std::size_t m = 0; m < hosts.all.size(); ++m) {
      if (hosts.node_of[m] == hosts.own) continue;
      const Portion& out = outgoing(call)[m];
      if (out.range.extent > 0 && receiver_for(transfer, hosts, m) == m) routes_.out[m].add(out, Side::source);
      if (receiver == hosts.all.self) routes_.in[m].add(incoming(call, m), Side::result);
    }
    network_.exchange(call, hosts.all, routes_, call.source, largest_overlap(transfer));
    if (transfer.kind == Collective::all_to_all) return;

    int sharers = 0;
    for (const std::size_t m : hosts.members[hosts.own]) {
      sharers += coincide(transfer.members[m].needed, transfer.own().needed) ? 1 : 0;
    }
    routes_.reset(hosts.local.size(), true);
    ElementStream& stream = receiver == hosts.all.self ? routes_.common : routes_.in[hosts.local_rank_of[receiver]];
    for (std::size_t m = 0; m < hosts.all.size() && sharers > 1; ++m) {
      if (hosts.node_of[m] != hosts.own) stream.add(incoming(call, m), Side::result);
    }
    shared_.exchange(call, hosts.local, routes_, Side::result, nullptr);
  }

  // Each element is summed by one rank, or by all in the same order, so replicas get the same bits. MPI's own
  // reductions promise neither that nor fp32 for 16-bit terms, and their maximum loses NaNs.
  void reduce(const Call& call, const NodeGroups& hosts) {
    const Transfer& transfer = *call.transfer;
    const NodeGroups& nodes = node_groups_.for_sums(transfer);
    const Portion whole = all_of(transfer.own().incoming);
    const auto members = static_cast<Index>(nodes.all.size());
    const Index size = transfer.element_size;
    const bool to_all = transfer.kind == Collective::all_reduce;
    if (to_all && nodes.count() == 1 && (members == 2 || whole.range.extent * size <= single_hop_bytes / members)) {
      routes_.reset(nodes.all.size(), true);
      routes_.common.add(whole, Side::source);
      routes_.out[nodes.all.self].add(whole, Side::source);
      return shared_.reduce(call, nodes.all, routes_, {call.combine, size}, call.result);
    }

    if (to_all) {
      portions_.clear();
      for (Index m = 0; m < members; ++m) portions_.push_back({whole.loops, piece_of(whole.range, members, m)});
    } else {
      portions_ = outgoing(call);
    }
    std::byte* result = call.result + portions_[nodes.all.self].range.offset * size;
    if (nodes.count() == 1) {
      routes_.reset(portions_.size(), false);
      for (std::size_t m = 0; m < portions_.size(); ++m) routes_.out[m].add(portions_[m], Side::source);
      shared_.reduce(call, nodes.all, routes_, {call.combine, size}, result);
    } else {
      // On one host agreement is still unchecked, and a member that disagrees would be waiting in shared memory.
      if (hosts.count() == 1) {
        routes_.reset(hosts.all.size(), true);
        shared_.exchange(call, hosts.all, routes_, Side::source, nullptr);
      }
      reduce_across(call, nodes, result);
    }
    if (to_all) gather(call, hosts, Side::result);
  }

  // Reduces each member's portion into its `result`, chunk by chunk: the member's proxy in every node group reduces
  // that group's terms, and the member reduces what the proxies send.
  [[gnu::noinline]] void reduce_across(const Call& call, const NodeGroups& nodes, std::byte* result) {
    const TwoLevelReduction reduction = two_level_reduction(call, nodes);
    const Index wide = reduction.within.result_size;
    const std::size_t self = nodes.all.self;
    const Index chunk =
        network_.chunk_elements(nodes.count() * ((nodes.largest + nodes.rails - 1) / nodes.rails), wide);
    Index longest = 0;
    for (const Portion& portion : portions_) longest = max(longest, portion.range.extent);
    terms_.resize(nodes.count());
    for (Index first = 0; first < longest; first += chunk) {
      const auto slice_of = [&](std::size_t member) {
        const Range& range = portions_[member].range;
        return Portion{portions_[member].loops, {range.offset + first, max(min(chunk, range.extent - first), 0)}};
      };
      const Index count = slice_of(self).range.extent;
      routes_.reset(nodes.local.size(), false);
      network_.out().clear();
      network_.in().clear();
      for (std::size_t m = 0; m < portions_.size(); ++m) {
        const Portion slice = slice_of(m);
        const std::size_t proxy = nodes.proxy_in(nodes.own, m);
        routes_.out[nodes.local_rank_of[proxy]].add(slice, Side::source);
        network_.out().add(proxy == self ? slice.range.extent * wide : 0);
        network_.in().add(nodes.proxy_in(nodes.node_of[m], self) == m ? count * wide : 0);
      }
      shared_.reduce(call, nodes.local, routes_, reduction.within, network_.out().at(0));
      network_.all_to_all(call, nodes.all);
      if (count == 0) continue;
      for (std::size_t node = 0; node < nodes.count(); ++node) {
        const std::size_t proxy = nodes.proxy_in(node, self);
        terms_[node] = (proxy == self ? network_.out() : network_.in()).at(proxy);
      }
      reduction.across(result + first * call.transfer->element_size, terms_.data(), static_cast<int>(nodes.count()), 0,
                       count);
    }
  }

  SharedMemory& shared_;
  Network& network_;
  NodeGroupCache node_groups_;
  ProcessGroup neighbors_;
  Routes routes_;
  CachedPortions recent_[cached_transfers];
  CachedPortions ragged_;
  // By member: what it contributes to a gather, or what it sums.
  std::vector<Portion> portions_;
  std::vector<const std::byte*> terms_;
};

}  // namespace typeshard::detail::mpi
