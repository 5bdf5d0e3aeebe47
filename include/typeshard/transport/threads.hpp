// Collectives between threads: each rank copies or reduces straight from its peers' buffers into its own result.
#pragma once

#include <exception>
#include <string>
#include <vector>

#include "typeshard/core/fixed_array.hpp"
#include "typeshard/cpu/copy.hpp"
#include "typeshard/transport/host_transport.hpp"
#include "typeshard/transport/thread_world.hpp"

namespace typeshard::detail {

class ThreadTransport final : public HostTransport {
 public:
  ThreadTransport(ThreadWorld& world, int rank) : world_(world), rank_(rank) {}
  ThreadTransport(const ThreadTransport&) = delete;
  ThreadTransport& operator=(const ThreadTransport&) = delete;
  ~ThreadTransport() override { stop(); }

  void poll() override { world_.throw_if_failed(); }

  void finish() override {
    stop();
    world_.mark_returned(rank_);
  }

 private:
  static constexpr Index beyond_cache_bytes = Index{16} << 20;
  static constexpr Index turn_bytes = Index{256} << 10;

  struct Group {
    Digest id;
    Digest rounds;
  };

  void run(const Call& call) override {
    try {
      world_.throw_if_failed();
      const Transfer& transfer = *call.transfer;
      post(call, call.source);
      if (reduces(transfer.kind)) {
        reduce(call);
      } else {
        gather(call);
      }
      release(call);
    } catch (...) {
      abandon();
      throw;
    }
  }

  void gather(const Call& call) {
    const Transfer& transfer = *call.transfer;
    if (transfer.own().needed.count * transfer.element_size >= beyond_cache_bytes) {
      meet(call);
      gather_large(call);
      return;
    }
    // Our own part needs nobody, so it fills the wait for the others.
    cpu::copy_on_team(transfer.own().incoming, transfer.element_size, call.source, call.result);
    meet(call);
    // Starting from our neighbour spreads the readers over the sources.
    const std::size_t count = transfer.members.size();
    for (std::size_t step = 1, i = to_size(transfer.self); step < count; ++step) {
      i = i + 1 == count ? 0 : i + 1;
      cpu::copy_on_team(transfer.members[i].incoming, transfer.element_size, posted_[i], call.result);
    }
  }

  // All ranks go through all sources at the same pace, so that one fetch from memory serves them all.
  TYPESHARD_COLD void gather_large(const Call& call) const {
    const std::vector<Member>& members = call.transfer->members;
    const Index size = call.transfer->element_size;
    const Index turns = call.transfer->own().needed.count * size / turn_bytes;
    cpu::in_parallel(turns, 1, [&](Index first, Index end) {
      for (Index turn = first; turn < end; ++turn) {
        for (std::size_t i = 0; i < members.size(); ++i) {
          const Range part = piece_of({0, members[i].incoming.size()}, turns, turn);
          for_each_run(members[i].incoming, part.offset, part.offset + part.extent,
                       [&](Index from, Index to, Index count) {
                         copy_past_cache(posted_[i] + from * size, call.result + to * size, count * size);
                       });
        }
      }
      finish_copies_past_cache();
    });
  }

  void reduce(const Call& call) {
    const Transfer& transfer = *call.transfer;
    const Index size = transfer.element_size;
    const int members = static_cast<int>(transfer.members.size());
    const Range all{0, transfer.own().needed.count};
    // Two members read no more by each reducing everything, which saves a round.
    const bool in_shares = transfer.kind == Collective::all_reduce && members > 2;
    const Range share = in_shares ? piece_of(all, members, transfer.self) : all;
    meet(call);
    cpu::in_parallel(share.extent, cpu::least_share_of(size), [&](Index begin, Index end) {
      for_each_run(transfer.own().incoming, share.offset + begin, share.offset + end,
                   [&](Index from, Index to, Index count) {
                     call.combine(call.result + to * size, posted_.begin(), members, from, count);
                   });
    });
    if (!in_shares) return;
    release(call);
    post(call, call.result);
    meet(call);
    for (int i = 0; i < members; ++i) {
      const Range other = piece_of(all, members, i);
      if (i == transfer.self) continue;
      cpu::copy_on_team(dense_copy(other.extent, other.offset, other.offset), size, posted_[to_size(i)], call.result);
    }
  }

  void post(const Call& call, const std::byte* data) {
    const Digest id = call.transfer->group;
    std::size_t g = 0;
    while (g < groups_.size() && groups_[g].id != id) ++g;
    if (g == groups_.size()) {
      groups_.grow_to(g + 1);
      groups_[g].id = id;
    }
    stamp_ = mix(id, ++groups_[g].rounds);
    data_ = data;

    ThreadWorld::Slot& own = world_.slot(rank_);
    own.signature = call.signature;
    own.data = data;
    own.call = &call;
    own.stamp.store(stamp_);
    world_.notify();
  }

  // Waits for every member's post, and leaves us free to read what they posted.
  void meet(const Call& call) {
    const std::vector<Member>& members = call.transfer->members;
    if (posted_.size() < members.size()) posted_.grow_to(members.size());
    bool agreed = true;
    for (std::size_t i = 0; i < members.size(); ++i) {
      const int peer = members[i].rank;
      posted_[i] = data_;
      if (peer == rank_) continue;
      const ThreadWorld::Slot& slot = world_.slot(peer);
      world_.await(rank_, {&slot.stamp, stamp_, peer, &call});
      agreed = agreed && slot.signature == call.signature;
      posted_[i] = slot.data;
    }
    // Either a failing peer sees this flag and waits for us, or we see its failure.
    world_.slot(rank_).reading.store(true);
    world_.throw_if_failed();
    if (!agreed) report_disagreement(members);
  }

  void release(const Call& call) {
    ThreadWorld::Slot& own = world_.slot(rank_);
    own.reading.store(false, std::memory_order_release);
    for (const Member& member : call.transfer->members) {
      if (member.rank == rank_) continue;
      world_.slot(member.rank).releases.fetch_add(1);
      ++releases_;
    }
    world_.notify();
    world_.await(rank_, {&own.releases, releases_, -1, &call});
  }

  [[noreturn]] TYPESHARD_COLD void report_disagreement(const std::vector<Member>& members) {
    Index ranks = 0;
    for (const Member& member : members) ranks = greater(ranks, member.rank + 1);
    std::vector<std::string> doing(to_size(ranks));
    for (const Member& member : members) doing[to_size(member.rank)] = describe(*world_.slot(member.rank).call);
    throw Error(disagreement_text + list_ranks(std::move(doing)));
  }

  TYPESHARD_COLD void abandon() {
    world_.slot(rank_).reading.store(false);
    world_.fail(std::current_exception(), message_of(std::current_exception()));
    world_.await_readers();
  }

  ThreadWorld& world_;
  int rank_;
  FixedArray<Group> groups_;
  Digest stamp_ = 0;
  const std::byte* data_ = nullptr;
  Digest releases_ = 0;
  FixedArray<const std::byte*> posted_;
};

}  // namespace typeshard::detail
