// Collectives within a host. Peers read a large source in place, if it lies in the rank's shared heap. Anything else
// goes in rounds: the rank fills a buffer that stays in the cache, and its peers read that.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "typeshard/backend/cpu/copy.hpp"
#include "typeshard/comm/mpi/deadlock.hpp"
#include "typeshard/comm/mpi/node_groups.hpp"
#include "typeshard/comm/mpi/segment.hpp"
#include "typeshard/comm/mpi/shared_heap.hpp"
#include "typeshard/comm/mpi/stream.hpp"
#include "typeshard/core/task.hpp"

namespace typeshard::detail::mpi {

// How the terms of a reduction are combined, and the size of a result element, which may differ from a term's.
struct LocalReduction {
  // Null for one term that is only copied.
  Combine combine = nullptr;
  Index result_size = 0;
};

// Double-buffered, so a rank never waits for its readers at the end of a round, and a small collective is a single hop.
// Makes no MPI calls.
class SharedMemory {
  // Written by one rank for one peer. Counts the rounds between the two, which both must run in the same order.
  struct PeerFlags {
    struct alignas(64) Signal {
      std::atomic<Digest> round;
      Digest signature;
      Digest group;
      LineageSum lineage;
      // Of the reader's slot in the writer's region; or, if `room` is 0, of the whole source in the writer's heap.
      Index offset;
      Index room;
      Index heap_bytes;
      bool more;
      bool is_strided;
      Strides strides;
    };
    // Processors fetch cache lines in pairs.
    alignas(128) Signal signals[2];
    alignas(128) std::atomic<Digest> rounds_read;
    // Set if the writer has failed, and so may have reused a source that the reader was still copying.
    std::atomic<bool> has_abandoned;
  };
  static_assert(std::atomic<Digest>::is_always_lock_free);

 public:
  // Collective. `buffer_bytes` is a multiple of 64.
  TYPESHARD_COLD SharedMemory(MPI_Comm comm, DeadlockDetector& detector, int domain, Index buffer_bytes)
      : segment_(comm, domain, sizeof(PeerFlags) + 2 * padding_per_peer, 2 * buffer_bytes),
        detector_(detector),
        rank_(rank_in(comm)),
        buffer_bytes_(buffer_bytes + padding_per_peer * segment_.ranks_on_host()),
        common_bytes_(buffer_bytes),
        peers_(to_size(segment_.ranks_on_host())),
        terms_(peers_.size()) {
    detector.share_host_with(segment_.ranks_on_machine());
  }

  Segment& segment() { return segment_; }

  PeerHeaps& heaps() { return heaps_; }

  // Sends `routes.out` from the call's buffer that `side` names, and receives `routes.in` into its result. `own`, if
  // given, is the local copy from source to result: each round does the part of it whose source is in the cache.
  void exchange(const Call& call, const ProcessGroup& group, Routes& routes, Side side, const Copy* own) {
    const Index size = call.transfer->element_size;
    const bool is_large = call.transfer->own().needed.count * size >= non_temporal_bytes;
    // A peer's result has the strides of ours only where both are sure to be dense.
    const bool may_lend = side == Side::source || reduces(call.transfer->kind);
    const Strides* strides = side == Side::source ? call.source_strides : nullptr;
    if (strides != nullptr) own = &send_in_source_order(call, group, routes);
    Round round = begin(call, group, routes, side == Side::source ? call.source : call.result, may_lend);
    round.strides = strides;
    Range own_left{0, own != nullptr ? own->size() : 0};
    const auto copy_own = [&](Index most) {
      const Index count = min(most, own_left.extent);
      if (count == 0) return;
      for_each_part(*own, {own_left.offset, count},
                    [&](const Copy& part) { copy_to_result(part, size, call.source, call.result, is_large); });
      own_left = {own_left.offset + count, own_left.extent - count};
    };
    const Loan loan(*this, round);
    for (; round.active > 0; round.is_first = false) {
      post(round);
      copy_own(round.lends() || own_left.extent * size <= round.slot ? own_left.extent : round.slot / size);
      await_posts(round);
      for (std::size_t step = 1, i = group.self; step < group.size(); ++step) {
        i = i + 1 == group.size() ? 0 : i + 1;
        if (!peers_[i].is_active) continue;
        if (round.is_first && peers_[i].strides != nullptr) receive_in_source_order(call, routes, i);
        if (peers_[i].room > 0) {
          routes.in[i].unpack(peers_[i].room, size, peers_[i].inbox, call.result);
        } else {
          routes.in[i].pull(size, peers_[i].inbox, side, call.result, is_large);
        }
      }
      release(round);
    }
    copy_own(own_left.extent);
    end(round);
  }

  // A reduce-scatter: every rank sends each peer the part of its term that the peer reduces. This rank's part is
  // `routes.out[group.self]`, and its sum is written contiguously to `result`.
  void reduce(const Call& call, const ProcessGroup& group, Routes& routes, const LocalReduction& reduction,
              std::byte* result) {
    const Index size = call.transfer->element_size;
    ElementStream& own = routes.out[group.self];
    if (reduction.combine == nullptr) {
      own.pack(own.left() * size, size, call.source, result);
      return;
    }
    Round round = begin(call, group, routes, call.source, true);
    const Loan loan(*this, round);
    const auto sum = [&](Index most) {
      const Index summed = own.for_each_run(most, [&](Index at, Index done, Index count) {
        for (std::size_t i = 0; i < group.size(); ++i) {
          terms_[i] =
              i == group.self ? call.source + at * size : peers_[i].inbox + (peers_[i].room > 0 ? done : at) * size;
        }
        cpu::in_parallel(count, cpu::grain_for(size), [&](Index first, Index last) {
          reduction.combine(result + (done + first) * reduction.result_size, terms_.data(),
                            static_cast<int>(group.size()), first, last - first);
        });
      });
      result += summed * reduction.result_size;
    };
    if (group.size() == 1) sum(own.left());
    for (; round.active > 0; round.is_first = false) {
      post(round);
      await_posts(round);
      bool more = false;
      bool is_staged = false;
      for (std::size_t i = 0; i < group.size(); ++i) {
        more = more || (i != group.self && peers_[i].more);
        is_staged = is_staged || (i != group.self && peers_[i].room > 0);
      }
      sum(is_staged ? round.slot / size : own.left());
      // Every term is needed in every round, so all pairs go on together.
      for (std::size_t i = 0; i < group.size(); ++i) peers_[i].more = more;
      release(round);
    }
    end(round);
  }

 private:
  // Gives every peer a slot of at least one cache line, however many peers there are.
  static constexpr Index padding_per_peer = 64;
  static constexpr Index small_round_bytes = 8192;

  // Below this, or in shorter runs, a buffer costs less than the wait for readers at the end.
  static constexpr Index least_lent_bytes = 16384;
  static constexpr Index least_lent_run = 256;
  static constexpr Index non_temporal_bytes = Index{16} << 20;

  struct Reader {
    int rank;
    Digest round;
  };

  // A member of the group. Two ranks go on with their rounds while either has more for the other.
  struct Peer {
    bool is_active = false;
    bool more = false;
    // What it has posted, and its signal's `room`.
    const std::byte* inbox = nullptr;
    Index room = 0;
    const Strides* strides = nullptr;
  };

  struct Round {
    const Call& call;
    const ProcessGroup& group;
    Routes& routes;
    const std::byte* source;
    // The bytes that a round has for each peer.
    Index slot;
    std::size_t active;
    // Where the source lies in our heap, if peers read it there.
    Index lent = -1;
    bool is_first = true;
    const Strides* strides = nullptr;

    bool lends() const { return lent >= 0; }
  };

  // Tells the readers of a lent source if this rank leaves by an exception.
  class Loan {
   public:
    Loan(SharedMemory& memory, const Round& round) : memory_(memory), round_(round) {}
    Loan(const Loan&) = delete;
    ~Loan() {
      for (std::size_t i = 0; round_.lends() && i < round_.group.size(); ++i) {
        memory_.flags_of(memory_.rank_, round_.group.ranks[i]).has_abandoned.store(true);
      }
    }

   private:
    SharedMemory& memory_;
    const Round& round_;
  };

  // Returns the local copy, in that order too.
  [[gnu::noinline]] const Copy& send_in_source_order(const Call& call, const ProcessGroup& group, Routes& routes) {
    const Transfer& transfer = *call.transfer;
    for (std::size_t i = 0; i < group.size(); ++i) {
      if ((i == group.self) != routes.is_common) continue;
      ElementStream& out = routes.is_common ? routes.common : routes.out[i];
      out.clear();
      transfer.members.visit((*routes.members)[i], [&](const Member& reader) {
        out.add(in_source_order(transfer.own().held, reader.needed, *call.source_strides, nullptr), Side::source);
      });
    }
    const Member& own = transfer.own();
    return local_copy_ = in_source_order(own.held, own.needed, *call.source_strides, call.result_strides).loops;
  }

  [[gnu::noinline]] void receive_in_source_order(const Call& call, Routes& routes, std::size_t i) const {
    routes.in[i].clear();
    call.transfer->members.visit((*routes.members)[i], [&](const Member& writer) {
      routes.in[i].add(
          in_source_order(writer.held, call.transfer->own().needed, *peers_[i].strides, call.result_strides),
          Side::result);
    });
  }

  Round begin(const Call& call, const ProcessGroup& group, Routes& routes, const std::byte* source, bool may_lend) {
    const std::size_t others = group.size() - 1;
    const Index size = call.transfer->element_size;
    const bool is_shared = routes.is_common || others <= 1;
    Round round{
        call,  group, routes, source, is_shared ? common_bytes_ : buffer_bytes_ / static_cast<Index>(others) / 64 * 64,
        others};
    Index in_runs = 0;
    for (std::size_t i = 0; i < group.size(); ++i) {
      peers_[i].is_active = i != group.self;
      const ElementStream& out = routes.is_common ? routes.common : routes.out[i];
      if (i != group.self && out.has_runs_of(least_lent_run, size)) in_runs += out.left() * size;
    }
    if (may_lend && in_runs >= least_lent_bytes) round.lent = heaps_.offset_of(source);
    return round;
  }

  // The source may change once its readers have finished.
  void end(Round& round) {
    for (std::size_t i = 0; round.lends() && i < round.group.size(); ++i) {
      const int peer = round.group.ranks[i];
      if (peer != rank_) await_read(round.call, {peer, detector_.sent_to(peer).shared});
    }
    round.lent = -1;
  }

  PeerFlags& flags_of(int writer, int reader) const {
    return reinterpret_cast<PeerFlags*>(segment_.region_of(writer))[segment_.index_on_host(reader)];
  }

  Index buffer_offset(std::uint32_t which) const {
    return Index{sizeof(PeerFlags)} * segment_.ranks_on_host() + which * buffer_bytes_;
  }

  void post(const Round& round) {
    const Call& call = round.call;
    const ProcessGroup& group = round.group;
    Routes& routes = round.routes;
    const Index size = call.transfer->element_size;
    current_ ^= 1U;
    // A reader that has joined a later round with us has finished, which is the usual case and costs no cache miss.
    for (const Reader& reader : readers_[current_]) {
      if (detector_.sent_to(reader.rank).shared <= reader.round) await_read(call, reader);
    }
    readers_[current_].clear();

    std::byte* region = segment_.region_of(rank_);
    const Index first = buffer_offset(current_);
    const auto slot_of = [&](std::size_t i) {
      return first + (routes.is_common ? 0 : round.slot * static_cast<Index>(i > group.self ? i - 1 : i));
    };
    posted_bytes_ = round.lends() ? 0 : routes.common.pack(round.slot, size, round.source, region + first);
    bool has_any_left = !round.lends() && routes.common.left() > 0;
    for (std::size_t i = 0; i < group.size() && !routes.is_common && !round.lends(); ++i) {
      if (!peers_[i].is_active) continue;
      posted_bytes_ = slot_of(i) - first + routes.out[i].pack(round.slot, size, round.source, region + slot_of(i));
      has_any_left = has_any_left || routes.out[i].left() > 0;
    }
    for (std::size_t i = 0; i < group.size(); ++i) {
      if (!peers_[i].is_active) continue;
      const int peer = group.ranks[i];
      const Digest number = ++detector_.sent_to(peer).shared;
      PeerFlags::Signal& signal = flags_of(rank_, peer).signals[number % 2];
      signal.signature = call.signature;
      signal.group = call.transfer->group;
      signal.lineage = call.lineage;
      signal.offset = round.lends() ? round.lent : slot_of(i);
      signal.room = round.lends() ? 0 : round.slot;
      signal.heap_bytes = round.lends() ? heaps_.own_bytes() : 0;
      signal.more = peers_[i].more = has_any_left;
      signal.is_strided = round.strides != nullptr;
      if (signal.is_strided) signal.strides = *round.strides;
      signal.round.store(number, std::memory_order_release);
      readers_[current_].push_back({peer, number});
    }
  }

  void await_read(const Call& call, const Reader& reader) {
    const std::atomic<Digest>& read = flags_of(reader.rank, rank_).rounds_read;
    detector_.await(call, {}, [&] { return read.load(std::memory_order_acquire) >= reader.round; });
  }

  // Waits for the post of every peer that is still active, and checks it.
  void await_posts(const Round& round) {
    const Call& call = round.call;
    const bool is_pairwise = static_cast<bool>(call.transfer->message_list);
    bool agreed = true;
    LineageSum lineage = call.lineage;
    for (std::size_t i = 0; i < round.group.size(); ++i) {
      if (!peers_[i].is_active) continue;
      const int peer = round.group.ranks[i];
      const Digest number = detector_.sent_to(peer).shared;
      const PeerFlags::Signal& signal = flags_of(peer, rank_).signals[number % 2];
      detector_.await(call, {peer, {number, 0}},
                      [&] { return signal.round.load(std::memory_order_acquire) == number; });
      if (signal.group != call.transfer->group) detector_.give_up(call, absence_text);
      agreed = agreed && signal.signature == call.signature && (!is_pairwise || call.matches(signal.lineage));
      lineage += signal.lineage;
      const std::byte* inbox = signal.room > 0 ? segment_.region_of(peer) : heaps_.map(peer, signal.heap_bytes);
      peers_[i] = {true, peers_[i].more || signal.more, inbox + signal.offset, signal.room,
                   signal.is_strided ? &signal.strides : nullptr};
    }
    // A transfer that spans hosts has already summed its lineages, in Network::agree.
    const bool sums = round.is_first && !is_pairwise && round.group.size() == call.transfer->members.size();
    if (!agreed || (sums && !lineage.agrees())) detector_.give_up(call, disagreement_text);
    // The peers have finished with the next buffer. Taking its cache lines back now saves the next small round a hop.
    const std::byte* next = segment_.region_of(rank_) + buffer_offset(current_ ^ 1U);
    for (Index at = 0; at < posted_bytes_ && posted_bytes_ <= small_round_bytes; at += 64)
      prefetch_for_writing(next + at);
  }

  void release(Round& round) {
    for (std::size_t i = 0; i < round.group.size(); ++i) {
      Peer& state = peers_[i];
      if (!state.is_active) continue;
      const int peer = round.group.ranks[i];
      if (state.room == 0 && flags_of(peer, rank_).has_abandoned.load()) detector_.give_up(round.call, absence_text);
      flags_of(rank_, peer).rounds_read.store(detector_.sent_to(peer).shared, std::memory_order_release);
      state.is_active = state.more;
      round.active -= state.more ? 0 : 1;
    }
  }

  Segment segment_;
  DeadlockDetector& detector_;
  int rank_;
  Index buffer_bytes_;
  Index common_bytes_;
  std::uint32_t current_ = 0;
  Index posted_bytes_ = 0;
  std::vector<Reader> readers_[2];
  PeerHeaps heaps_;
  Copy local_copy_;
  std::vector<Peer> peers_;
  std::vector<const std::byte*> terms_;
};

}  // namespace typeshard::detail::mpi
