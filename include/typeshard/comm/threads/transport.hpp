// Collectives between threads, in which each rank copies or reduces straight from its peers' buffers. If all ranks need
// the same result and it exceeds the cache, each instead writes its part into every rank's result.
#pragma once

#include <cstdint>
#include <exception>
#include <string>

#include "typeshard/backend/cpu/copy.hpp"
#include "typeshard/comm/host_transport.hpp"
#include "typeshard/comm/threads/world.hpp"
#include "typeshard/core/fixed_array.hpp"

namespace typeshard::detail {

class ThreadTransport final : public HostTransport {
 public:
  ThreadTransport(ThreadWorld& world, int rank) : world_(world), rank_(rank) {}
  ~ThreadTransport() override {
    stop();
    await_peer_reads();
  }

  void poll() override { world_.throw_if_failed(); }

  void finish() override {
    stop();
    await_peer_reads();
    world_.mark_returned(rank_);
  }

  [[gnu::noinline]] void await_peer_reads() noexcept override {
    if (!is_release_deferred_) return;
    try {
      await_deferred_release(parity_);
    } catch (...) {
      // The next collective throws the error again.
      world_.await_readers();
    }
  }

 private:
  static constexpr Index non_temporal_bytes = Index{16} << 20;
  // Short enough that the next chunks are being prefetched while one is written.
  static constexpr Index chunk_bytes = 512;

  struct Group {
    Digest id;
    Digest rounds;
  };

  // What each member has posted for this round, and in which of its two posts.
  struct Posted : Counted {
    explicit Posted(std::size_t members) : data(members), parities(members) {}

    FixedArray<const std::byte*> data;
    FixedArray<std::byte> parities;
  };

  void run(const Call& call) override {
    try {
      world_.throw_if_failed();
      const Transfer& transfer = *call.transfer;
      post(call, call.source);
      const bool is_large = is_non_temporal(transfer);
      if (transfer.message_list) {
        receive_messages(call);
      } else if (is_large) {
        run_non_temporal(call);
      } else if (reduces(transfer.kind)) {
        reduce(call);
      } else {
        gather(call);
      }
      // Peers may still be writing a large result, or reading the result of a two-shot all-reduce.
      release(call, call.defers_release && !is_large && !is_two_shot(transfer));
    } catch (...) {
      abandon();
      throw;
    }
  }

  void gather(const Call& call) {
    const Transfer& transfer = *call.transfer;
    // The local copy needs no peer, so it overlaps the wait for the others.
    if (!call.is_strided()) cpu::copy_on_team(transfer.own().incoming, transfer.element_size, call.source, call.result);
    await_posts(call);
    if (call.is_strided() || has_strided_peer_) return gather_strided(call, !call.is_strided());
    // Starting from the next rank spreads the readers over the sources.
    const std::size_t count = transfer.members.size();
    for (std::size_t step = 1, i = to_size(transfer.self); step < count; ++step) {
      i = i + 1 == count ? 0 : i + 1;
      transfer.members.visit(i, [&](const Member& member) {
        cpu::copy_on_team(member.incoming, transfer.element_size, posted_->data[i], call.result);
      });
    }
  }

  TYPESHARD_COLD void gather_strided(const Call& call, bool has_own_part) {
    const Members& members = call.transfer->members;
    const auto self = to_size(call.transfer->self);
    for (std::size_t step = has_own_part ? 1 : 0; step < members.size(); ++step) {
      const std::size_t i = (self + step) % members.size();
      const ThreadWorld::Slot& slot = world_.slot(members.rank(i));
      // A strided call never defers its release, so it is still there.
      const bool is_strided = (slot.post_of(stamp_).signature & 1U) != 0;
      cpu::copy_on_team(call.incoming(members[i], is_strided ? slot.call_of(stamp_).source_strides : nullptr),
                        call.transfer->element_size, posted_->data[i], call.result);
    }
  }

  [[gnu::noinline]] void receive_messages(const Call& call) {
    await_posts(call);
    for (const auto& [member, copy] : call.transfer->messages()->receives) {
      cpu::copy_on_team(copy, call.transfer->element_size, posted_->data[member], call.result);
    }
  }

  // With short rows, several ranks would write to one cache line. All members of an all-gather or an all-reduce need
  // the same box, so they all decide alike.
  static bool is_non_temporal(const Transfer& transfer) {
    if (transfer.own().needed.count * transfer.element_size < non_temporal_bytes) return false;
    if (transfer.element_size > chunk_bytes / 2 || transfer.message_list) return false;
    const Copy first = transfer.members[0].incoming;
    return has_dense_rows(first) && first.count[first.dims - 1] * transfer.element_size >= chunk_bytes;
  }

  static bool has_common_result(const Transfer& transfer) {
    return transfer.kind == Collective::all_gather || transfer.kind == Collective::all_reduce;
  }

  // Reads every byte from memory once, and bypasses the cache when writing.
  TYPESHARD_COLD void run_non_temporal(const Call& call) {
    const Transfer& transfer = *call.transfer;
    const int members = static_cast<int>(transfer.members.size());
    await_posts(call);
    if (call.is_strided() || has_strided_peer_) return gather_strided(call, false);
    for (int i = 0; i < members; ++i) {
      if (i != transfer.self && (has_common_result(transfer) || reduces(transfer.kind))) continue;
      const Copy incoming = transfer.members[to_size(i)].incoming;
      const Range all{0, incoming.size()};
      process_part(call, i, incoming, transfer.kind == Collective::all_reduce ? piece_of(all, members, i) : all, true);
    }
  }

  // Handles elements `part` of member `source`: with non-temporal stores, or else by reducing into our result.
  [[gnu::noinline]] void process_part(const Call& call, int source, const Copy& incoming, Range part,
                                      bool non_temporal) const {
    const Transfer& transfer = *call.transfer;
    cpu::in_parallel(part.extent, cpu::grain_for(transfer.element_size), [&](Index begin, Index end) {
      const auto visit = [&](Index from, Index to, Index count) {
        if (non_temporal) return store_non_temporal(call, source, from, to, count);
        call.combine(call.result + to * transfer.element_size, posted_->data.begin(),
                     static_cast<int>(transfer.members.size()), from, count);
      };
      for_each_run(incoming, part.offset + begin, part.offset + end, visit);
      if (non_temporal) cpu::fence_non_temporal_stores();
    });
  }

  [[gnu::noinline]] void store_non_temporal(const Call& call, int source, Index from, Index to, Index count) const {
    const Members& members = call.transfer->members;
    const std::byte* const* posted = posted_->data.begin();
    const Index size = call.transfer->element_size;
    alignas(64) std::byte sums[chunk_bytes];
    const Index most = chunk_bytes / size;
    // Chunks end at cache line boundaries.
    auto skew = static_cast<Index>(reinterpret_cast<std::uintptr_t>(call.result + to * size) % 64);
    for (Index n = 0; count > 0; from += n, to += n, count -= n, skew = 0) {
      n = min(skew == 0 ? most : (chunk_bytes - skew) / size, count);
      const std::byte* values = posted[source] + from * size;
      const bool is_sum = reduces(call.transfer->kind);
      for (std::size_t i = 0; i < members.size(); ++i) {
        if (is_sum || i == to_size(source)) cpu::prefetch_next_page(posted[i] + from * size, n * size);
      }
      if (is_sum) {
        call.combine(sums, posted, static_cast<int>(members.size()), from, n);
        values = sums;
      }
      cpu::copy_non_temporal(values, call.result + to * size, n * size);
      for (std::size_t i = 0; has_common_result(*call.transfer) && i < members.size(); ++i) {
        const int peer = members.rank(i);
        if (peer == rank_) continue;
        cpu::copy_non_temporal(values, world_.slot(peer).call_of(stamp_).result + to * size, n * size);
      }
    }
  }

  // A reduce-scatter, then an all-gather. Two members read no more by each reducing everything, which saves a round.
  static bool is_two_shot(const Transfer& transfer) {
    return transfer.kind == Collective::all_reduce && transfer.members.size() > 2;
  }

  void reduce(const Call& call) {
    const Transfer& transfer = *call.transfer;
    const Index size = transfer.element_size;
    const int members = static_cast<int>(transfer.members.size());
    const Range all{0, transfer.own().needed.count};
    const bool two_shot = is_two_shot(transfer);
    const Range part = two_shot ? piece_of(all, members, transfer.self) : all;
    await_posts(call);
    process_part(call, transfer.self, transfer.own().incoming, part, false);
    if (!two_shot) return;
    release(call, false);
    post(call, call.result);
    await_posts(call);
    for (int i = 0; i < members; ++i) {
      const Range other = piece_of(all, members, i);
      if (i == transfer.self) continue;
      cpu::copy_on_team(dense_copy(other.extent, other.offset, other.offset), size, posted_->data[to_size(i)],
                        call.result);
    }
  }

  [[gnu::noinline]] void post(const Call& call, const std::byte* data) {
    const Digest id = call.transfer->group;
    std::size_t g = 0;
    while (g < groups_.size() && groups_[g].id != id) ++g;
    if (g == groups_.size()) {
      groups_.grow_to(g + 1);
      groups_[g].id = id;
    }
    // Ranks that plan different neighbour exchanges need not list each other, so they must not see each other's posts.
    stamp_ = mix(id + (call.transfer->message_list ? call.signature : 0), ++groups_[g].rounds);
    data_ = data;

    parity_ ^= 1U;
    ThreadWorld::Post& own = world_.slot(rank_).posts[parity_];
    own.signature = call.signature << 1U | (call.is_strided() ? 1U : 0U);
    own.data = data;
    own.lineage = call.lineage;
    world_.slot(rank_).calls[parity_] = &call;
    own.stamp.store(stamp_);
    world_.notify();
  }

  const ThreadWorld::Slot& await_post(const Call& call, int peer) {
    const ThreadWorld::Slot& slot = world_.slot(peer);
    world_.await(rank_, {&slot.posts[0].stamp, stamp_, peer, &call, &slot.posts[1].stamp});
    return slot;
  }

  // In a large group the list exists only while the rank copies, so that thousands of waiting ranks do not hold one.
  TYPESHARD_COLD void allocate_posted(const Call& call) {
    const Members& members = call.transfer->members;
    for (std::size_t i = 0; i < members.size() && members.is_computed(); ++i) await_post(call, members.rank(i));
    posted_ = Ref<Posted>(new Posted(members.size()));
  }

  // Waits for every member's post, and checks that the calls agree. The posted buffers may then be read.
  void await_posts(const Call& call) {
    const Members& members = call.transfer->members;
    if (members.is_computed() || !posted_ || posted_->data.size() < members.size()) allocate_posted(call);
    const Posted& posted = *posted_;
    const bool is_pairwise = static_cast<bool>(call.transfer->message_list);
    bool agreed = true;
    has_strided_peer_ = false;
    LineageSum lineage = call.lineage;
    for (std::size_t i = 0; i < members.size(); ++i) {
      const int peer = members.rank(i);
      posted.data[i] = data_;
      if (peer == rank_) continue;
      const ThreadWorld::Slot& slot = await_post(call, peer);
      const std::size_t parity = slot.parity_of(stamp_);
      const ThreadWorld::Post& theirs = slot.posts[parity];
      agreed =
          agreed && (theirs.signature ^ call.signature << 1U) <= 1 && (!is_pairwise || call.matches(theirs.lineage));
      has_strided_peer_ = has_strided_peer_ || (theirs.signature & 1U) != 0;
      lineage += theirs.lineage;
      posted.data[i] = theirs.data;
      posted.parities[i] = static_cast<std::byte>(parity);
    }
    // Either a failing peer sees this flag and waits for us, or we see its failure.
    world_.slot(rank_).reading.store(true);
    world_.throw_if_failed();
    if (!agreed || !(is_pairwise || lineage.agrees())) report_disagreement(members);
  }

  // With `defers`, the rank does not wait for its peers to release its source, so the collective is a single hop.
  [[gnu::noinline]] void release(const Call& call, bool defers) {
    const Transfer& transfer = *call.transfer;
    ThreadWorld::Slot& own = world_.slot(rank_);
    own.reading.store(false, std::memory_order_release);
    for (std::size_t i = 0; i < transfer.members.size(); ++i) {
      const int peer = transfer.members.rank(i);
      if (peer == rank_) continue;
      world_.slot(peer).releases[static_cast<std::size_t>(posted_->parities[i])].fetch_add(1);
      ++releases_[parity_];
    }
    if (transfer.members.is_computed()) posted_ = {};
    world_.notify();
    // Peers that have joined this round have finished with the previous one.
    if (!defers || deferred_group_ != transfer.group) await_deferred_release(parity_ ^ 1U);
    if (defers) {
      deferred_group_ = transfer.group;
      is_release_deferred_ = true;
      return;
    }
    world_.await(rank_, {&own.releases[parity_], releases_[parity_], -1, &call});
    // The peers have finished with our posts. Taking the cache line back now makes the next post faster.
    prefetch_for_writing(own.posts);
  }

  [[gnu::noinline]] void await_deferred_release(std::size_t parity) {
    if (!is_release_deferred_) return;
    is_release_deferred_ = false;
    world_.await(rank_, {&world_.slot(rank_).releases[parity], releases_[parity]});
  }

  [[noreturn]] TYPESHARD_COLD void report_disagreement(const Members& members) {
    Index ranks = 0;
    for (const Member& member : members) ranks = max(ranks, member.rank + 1);
    const FixedArray<std::string> statuses(to_size(ranks));
    for (const Member& member : members)
      append(statuses[to_size(member.rank)], {describe(world_.slot(member.rank).call_of(stamp_))});
    throw Error(list_ranks(disagreement_text, statuses.begin(), statuses.size()));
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
  // Which of our two posts is the latest, and the release count that each must reach.
  std::size_t parity_ = 0;
  Digest releases_[2] = {};
  // Whether peers may still be reading the source of the last finished round, and their group.
  bool is_release_deferred_ = false;
  Digest deferred_group_ = 0;
  bool has_strided_peer_ = false;
  Ref<Posted> posted_;
};

}  // namespace typeshard::detail
