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

// How the terms of a reduction become its result, whose elements may be of another size.
struct Fold {
  // Null for one term that is only copied.
  Combine combine = nullptr;
  Index result_size = 0;
};

// A rank alternates between two buffers, so it never waits for its readers at the end of a round, and a small
// collective is a single hop. Calls no MPI.
class SharedMemory {
  // Written by one rank for one peer. They count the rounds that the two have had, which both must take in one order.
  struct Line {
    struct Signal {
      std::atomic<Digest> round;
      Digest signature;
      LineageSum lineage;
      // Half of its digest, so that both signals share a cache line.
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
  TYPESHARD_COLD SharedMemory(MPI_Comm comm, DeadlockDetector& watch, int domain, Index buffer_bytes)
      : segment_(comm, domain, sizeof(Line) + 2 * spare_per_peer, 2 * buffer_bytes),
        watch_(watch),
        rank_(rank_in(comm)),
        buffer_bytes_(buffer_bytes + spare_per_peer * segment_.ranks_on_host()),
        common_bytes_(buffer_bytes),
        inbox_(to_size(segment_.ranks_on_host())),
        terms_(inbox_.size()) {
    watch.share_host_with(segment_.ranks_on_node());
  }

  Segment& segment() { return segment_; }

  // Sends `routes.out` from `source` and receives `routes.in` into the call's result. `own`, if given, is copied
  // between the two overlap_work, a part in each round, while that part of the source is in the cache.
  void exchange(const Call& call, const ProcessGroup& party, Routes& routes, const std::byte* source, const Copy* own) {
    const Index size = call.transfer->element_size;
    const Index lane = lane_bytes(party, routes);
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
    for (bool more = party.size() > 1; more;) {
      more = post(call, party, routes, source, lane);
      copy_own(min(copied + lane / size, own_count));
      more = meet(call, party, routes, lane) || more;
      for (std::size_t step = 1, i = party.self; step < party.size(); ++step) {
        i = i + 1 == party.size() ? 0 : i + 1;
        routes.in[i].unpack(lane / size, size, inbox_[i], call.result);
      }
      release(party);
    }
    copy_own(own_count);
  }

  // Every rank sends each other the part of its term that the other sums. Ours is `routes.out[party.self]`, and its
  // sum goes densely to `result`.
  void reduce(const Call& call, const ProcessGroup& party, Routes& routes, const Fold& fold, std::byte* result) {
    const Index size = call.transfer->element_size;
    const int parts = static_cast<int>(party.size());
    Stream& own = routes.out[party.self];
    if (fold.combine == nullptr) {
      own.pack(own.left(), size, call.source, result);
      return;
    }
    const auto sum = [&](Index most) {
      const Index summed = own.advance(most, [&](Index at, Index done, Index count) {
        for (std::size_t i = 0; i < party.size(); ++i) {
          terms_[i] = i == party.self ? call.source + at * size : inbox_[i] + done * size;
        }
        cpu::in_parallel(count, cpu::least_share_of(size), [&](Index begin, Index end) {
          fold.combine(result + (done + begin) * fold.result_size, terms_.data(), parts, begin, end - begin);
        });
      });
      result += summed * fold.result_size;
    };
    if (parts == 1) return sum(own.left());
    const Index lane = lane_bytes(party, routes);
    for (bool more = true; more;) {
      more = post(call, party, routes, call.source, lane);
      more = meet(call, party, routes, lane) || more;
      sum(lane / size);
      release(party);
    }
  }

 private:
  // Leaves every peer a lane of a cache line at least, however many they are.
  static constexpr Index spare_per_peer = 64;
  static constexpr Index small_round_bytes = 8192;

  struct Reader {
    int rank;
    Digest round;
  };

  Index lane_bytes(const ProcessGroup& party, const Routes& routes) const {
    if (routes.is_common || party.size() <= 2) return common_bytes_;
    return buffer_bytes_ / static_cast<Index>(party.size() - 1) / 64 * 64;
  }

  static Index lane_offset(const Routes& routes, Index lane, std::size_t writer, std::size_t reader) {
    return routes.is_common ? 0 : lane * static_cast<Index>(reader > writer ? reader - 1 : reader);
  }

  Line& line(int writer, int reader) const {
    return reinterpret_cast<Line*>(segment_.region_of(writer))[segment_.index_on_host(reader)];
  }

  std::byte* buffer(int writer, std::uint32_t which) const {
    return segment_.region_of(writer) + Index{sizeof(Line)} * segment_.ranks_on_host() + which * buffer_bytes_;
  }

  // Returns whether we have more to send.
  bool post(const Call& call, const ProcessGroup& party, Routes& routes, const std::byte* source, Index lane) {
    const Index size = call.transfer->element_size;
    current_ ^= 1U;
    await_readers(call);
    std::byte* out = buffer(rank_, current_);
    posted_bytes_ = size * routes.common.pack(lane / size, size, source, out);
    bool more = routes.common.left() > 0;
    for (std::size_t i = 0; i < party.size() && !routes.is_common; ++i) {
      if (i == party.self) continue;
      const Index offset = lane_offset(routes, lane, party.self, i);
      posted_bytes_ = offset + size * routes.out[i].pack(lane / size, size, source, out + offset);
      more = more || routes.out[i].left() > 0;
    }
    for (const int peer : party.ranks) {
      if (peer == rank_) continue;
      const Digest round = ++watch_.sent_to(peer).shared;
      Line::Signal& signal = line(rank_, peer).signals[round % 2];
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
      if (watch_.sent_to(reader.rank).shared > reader.round) continue;
      const std::atomic<Digest>& read = line(reader.rank, rank_).rounds_read;
      watch_.await(call, {}, [&] { return read.load(std::memory_order_acquire) >= reader.round; });
    }
    readers_[current_].clear();
  }

  // Waits for every peer's post, and checks it. Returns whether any has more to send.
  bool meet(const Call& call, const ProcessGroup& party, const Routes& routes, Index lane) {
    bool more = false;
    bool agreed = true;
    LineageSum lineage = call.lineage;
    for (std::size_t i = 0; i < party.size(); ++i) {
      if (i == party.self) continue;
      const int peer = party.ranks[i];
      const Digest round = watch_.sent_to(peer).shared;
      const Line::Signal& signal = line(peer, rank_).signals[round % 2];
      watch_.await(call, {peer, {round, 0}}, [&] { return signal.round.load(std::memory_order_acquire) == round; });
      if (signal.group != static_cast<std::uint32_t>(call.transfer->group)) watch_.give_up(call, absence_text);
      agreed = agreed && signal.signature == call.signature;
      lineage += signal.lineage;
      more = more || signal.more;
      inbox_[i] = buffer(peer, signal.buffer) + lane_offset(routes, lane, i, party.self);
    }
    // Members on several hosts have added theirs up already.
    agreed = agreed && (lineage.agrees() || party.size() < call.transfer->members.size());
    if (!agreed) watch_.give_up(call, disagreement_text);
    if (posted_bytes_ <= small_round_bytes) claim_next_buffer();
    return more;
  }

  // The peers have finished with it. Taking it out of their caches now saves the next small round a hop.
  void claim_next_buffer() const {
    const std::byte* next = buffer(rank_, current_ ^ 1U);
    for (Index at = 0; at < posted_bytes_; at += 64) prefetch_for_writing(next + at);
  }

  void release(const ProcessGroup& party) {
    for (const int peer : party.ranks) {
      if (peer != rank_) line(rank_, peer).rounds_read.store(watch_.sent_to(peer).shared, std::memory_order_release);
    }
  }

  Segment segment_;
  DeadlockDetector& watch_;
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
