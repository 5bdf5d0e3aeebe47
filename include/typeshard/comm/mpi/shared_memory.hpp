// Collectives within a host, in rounds: each rank fills a buffer that stays in the cache, and its peers read it.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "typeshard/backend/cpu/copy.hpp"
#include "typeshard/comm/mpi/deadlock.hpp"
#include "typeshard/comm/mpi/node_groups.hpp"
#include "typeshard/comm/mpi/segment.hpp"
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
    struct Signal {
      std::atomic<Digest> round;
      Digest signature;
      LineageSum lineage;
      // Half of the group's digest, so that both signals share a cache line.
      std::uint32_t group;
      std::uint8_t buffer;
      bool more;
    };
    // Processors fetch cache lines in pairs.
    alignas(128) Signal signals[2];
    alignas(128) std::atomic<Digest> rounds_read;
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
        inbox_(to_size(segment_.ranks_on_host())),
        terms_(inbox_.size()) {
    detector.share_host_with(segment_.ranks_on_machine());
  }

  Segment& segment() { return segment_; }

  // Sends `routes.out` from `source` and receives `routes.in` into the call's result. `own`, if given, is the local
  // copy from source to result: each round does the part of it whose source is in the cache.
  void exchange(const Call& call, const ProcessGroup& group, Routes& routes, const std::byte* source, const Copy* own) {
    const Index size = call.transfer->element_size;
    const Index slot = slot_bytes(group, routes);
    const Index own_count = own != nullptr ? own->size() : 0;
    Index copied = 0;
    const auto copy_own = [&](Index end) {
      if (copied == end) return;
      if (end - copied == own_count) {
        cpu::copy_on_team(*own, size, source, call.result);
      } else {
        for_each_run(*own, copied, end, [&](Index from, Index to, Index count) {
          cpu::copy_on_team(source + from * size, call.result + to * size, count * size);
        });
      }
      copied = end;
    };
    for (bool more = group.size() > 1; more;) {
      more = post(call, group, routes, source, slot);
      copy_own(min(copied + slot / size, own_count));
      more = await_posts(call, group, routes, slot) || more;
      for (std::size_t step = 1, i = group.self; step < group.size(); ++step) {
        i = i + 1 == group.size() ? 0 : i + 1;
        routes.in[i].unpack(slot, size, inbox_[i], call.result);
      }
      release(group);
    }
    copy_own(own_count);
  }

  // A reduce-scatter: every rank sends each peer the part of its term that the peer reduces. This rank's part is
  // `routes.out[group.self]`, and its sum is written contiguously to `result`.
  void reduce(const Call& call, const ProcessGroup& group, Routes& routes, const LocalReduction& reduction,
              std::byte* result) {
    const Index size = call.transfer->element_size;
    const int parts = static_cast<int>(group.size());
    ElementStream& own = routes.out[group.self];
    if (reduction.combine == nullptr) {
      own.pack(own.left() * size, size, call.source, result);
      return;
    }
    const auto sum = [&](Index most) {
      const Index summed = own.advance(most, [&](Index at, Index done, Index count) {
        for (std::size_t i = 0; i < group.size(); ++i) {
          terms_[i] = i == group.self ? call.source + at * size : inbox_[i] + done * size;
        }
        cpu::in_parallel(count, cpu::grain_for(size), [&](Index begin, Index end) {
          reduction.combine(result + (done + begin) * reduction.result_size, terms_.data(), parts, begin, end - begin);
        });
      });
      result += summed * reduction.result_size;
    };
    if (parts == 1) return sum(own.left());
    const Index slot = slot_bytes(group, routes);
    for (bool more = true; more;) {
      more = post(call, group, routes, call.source, slot);
      more = await_posts(call, group, routes, slot) || more;
      sum(slot / size);
      release(group);
    }
  }

 private:
  // Gives every peer a slot of at least one cache line, however many peers there are.
  static constexpr Index padding_per_peer = 64;
  static constexpr Index small_round_bytes = 8192;

  struct Reader {
    int rank;
    Digest round;
  };

  Index slot_bytes(const ProcessGroup& group, const Routes& routes) const {
    if (routes.is_common || group.size() <= 2) return common_bytes_;
    return buffer_bytes_ / static_cast<Index>(group.size() - 1) / 64 * 64;
  }

  static Index slot_offset(const Routes& routes, Index slot, std::size_t writer, std::size_t reader) {
    return routes.is_common ? 0 : slot * static_cast<Index>(reader > writer ? reader - 1 : reader);
  }

  PeerFlags& flags_of(int writer, int reader) const {
    return reinterpret_cast<PeerFlags*>(segment_.region_of(writer))[segment_.index_on_host(reader)];
  }

  std::byte* buffer(int writer, std::uint32_t which) const {
    return segment_.region_of(writer) + Index{sizeof(PeerFlags)} * segment_.ranks_on_host() + which * buffer_bytes_;
  }

  // Returns whether we have more to send.
  bool post(const Call& call, const ProcessGroup& group, Routes& routes, const std::byte* source, Index slot) {
    const Index size = call.transfer->element_size;
    current_ ^= 1U;
    await_readers(call);
    std::byte* out = buffer(rank_, current_);
    posted_bytes_ = routes.common.pack(slot, size, source, out);
    bool more = routes.common.left() > 0;
    for (std::size_t i = 0; i < group.size() && !routes.is_common; ++i) {
      if (i == group.self) continue;
      const Index offset = slot_offset(routes, slot, group.self, i);
      posted_bytes_ = offset + routes.out[i].pack(slot, size, source, out + offset);
      more = more || routes.out[i].left() > 0;
    }
    for (const int peer : group.ranks) {
      if (peer == rank_) continue;
      const Digest round = ++detector_.sent_to(peer).shared;
      PeerFlags::Signal& signal = flags_of(rank_, peer).signals[round % 2];
      signal.group = static_cast<std::uint32_t>(call.transfer->group);
      signal.lineage = call.lineage;
      signal.signature = call.signature;
      signal.buffer = static_cast<std::uint8_t>(current_);
      signal.more = more;
      signal.round.store(round, std::memory_order_release);
      readers_[current_].push_back({peer, round});
    }
    return more;
  }

  // A reader that has joined a later round with us has finished, which is the usual case and costs no cache miss.
  void await_readers(const Call& call) {
    for (const Reader& reader : readers_[current_]) {
      if (detector_.sent_to(reader.rank).shared > reader.round) continue;
      const std::atomic<Digest>& read = flags_of(reader.rank, rank_).rounds_read;
      detector_.await(call, {}, [&] { return read.load(std::memory_order_acquire) >= reader.round; });
    }
    readers_[current_].clear();
  }

  // Waits for every peer's post, and checks it. Returns whether any has more to send.
  bool await_posts(const Call& call, const ProcessGroup& group, const Routes& routes, Index slot) {
    bool more = false;
    bool agreed = true;
    LineageSum lineage = call.lineage;
    for (std::size_t i = 0; i < group.size(); ++i) {
      if (i == group.self) continue;
      const int peer = group.ranks[i];
      const Digest round = detector_.sent_to(peer).shared;
      const PeerFlags::Signal& signal = flags_of(peer, rank_).signals[round % 2];
      detector_.await(call, {peer, {round, 0}}, [&] { return signal.round.load(std::memory_order_acquire) == round; });
      if (signal.group != static_cast<std::uint32_t>(call.transfer->group)) detector_.give_up(call, absence_text);
      agreed = agreed && signal.signature == call.signature;
      lineage += signal.lineage;
      more = more || signal.more;
      inbox_[i] = buffer(peer, signal.buffer) + slot_offset(routes, slot, i, group.self);
    }
    // A transfer that spans hosts has already summed its lineages, in Network::agree.
    agreed = agreed && (lineage.agrees() || group.size() < call.transfer->members.size());
    if (!agreed) detector_.give_up(call, disagreement_text);
    if (posted_bytes_ <= small_round_bytes) claim_next_buffer();
    return more;
  }

  // The peers have finished with the next buffer. Taking its cache lines back now saves the next small round a hop.
  void claim_next_buffer() const {
    const std::byte* next = buffer(rank_, current_ ^ 1U);
    for (Index at = 0; at < posted_bytes_; at += 64) prefetch_for_writing(next + at);
  }

  void release(const ProcessGroup& group) {
    for (const int peer : group.ranks) {
      if (peer == rank_) continue;
      flags_of(rank_, peer).rounds_read.store(detector_.sent_to(peer).shared, std::memory_order_release);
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
  std::vector<const std::byte*> inbox_;
  std::vector<const std::byte*> terms_;
};

}  // namespace typeshard::detail::mpi
