// Collectives between threads: each rank copies or reduces straight from its peers' buffers into its own result.
// Where all need the same result and no cache holds it, each instead writes its share into everybody's.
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
  ThreadTransport(const ThreadTransport&) = delete;
  ThreadTransport& operator=(const ThreadTransport&) = delete;
  ~ThreadTransport() override {
    stop();
    settle();
  }

  void poll() override { world_.throw_if_failed(); }

  void finish() override {
    stop();
    settle();
    world_.mark_returned(rank_);
  }

  [[gnu::noinline]] void settle() noexcept override {
    if (!is_lending_) return;
    try {
      end_loan(turn_);
    } catch (...) {
      // The next collective throws it again.
      world_.await_readers();
    }
  }

 private:
  static constexpr Index beyond_cache_bytes = Index{16} << 20;
  // Short enough that the fetches for the next ones are under way while this one is written.
  static constexpr Index stretch_bytes = 512;

  struct Group {
    Digest id;
    Digest rounds;
  };

  // What each member has posted for this round, and in which of its two posts.
  struct Posted : Counted {
    explicit Posted(std::size_t members) : data(members), turns(members) {}

    FixedArray<const std::byte*> data;
    FixedArray<std::byte> turns;
  };

  void run(const Call& call) override {
    try {
      world_.throw_if_failed();
      const Transfer& transfer = *call.transfer;
      post(call, call.source);
      const bool is_large = is_streamed(transfer);
      if (is_large) {
        stream(call);
      } else if (reduces(transfer.kind)) {
        reduce(call);
      } else {
        gather(call);
      }
      // Peers may be writing a large result, and reading the result of an all-reduce in shares.
      release(call, call.lends_source && !is_large && !is_reduced_in_shares(transfer));
    } catch (...) {
      abandon();
      throw;
    }
  }

  void gather(const Call& call) {
    const Transfer& transfer = *call.transfer;
    // Our own part needs nobody, so it fills the wait for the others.
    cpu::copy_on_team(transfer.own().incoming, transfer.element_size, call.source, call.result);
    meet(call);
    // Starting from our neighbour spreads the readers over the sources.
    const std::size_t count = transfer.members.size();
    for (std::size_t step = 1, i = to_size(transfer.self); step < count; ++step) {
      i = i + 1 == count ? 0 : i + 1;
      transfer.members.visit(i, [&](const Member& member) {
        cpu::copy_on_team(member.incoming, transfer.element_size, posted_->data[i], call.result);
      });
    }
  }

  // Short runs would leave several ranks writing to one cache line. The members of an all-gather or an all-reduce need
  // the same, so they all answer alike.
  static bool is_streamed(const Transfer& transfer) {
    if (transfer.own().needed.count * transfer.element_size < beyond_cache_bytes) return false;
    const Copy first = transfer.members[0].incoming;
    return has_dense_rows(first) && first.count[first.dims - 1] * transfer.element_size >= stretch_bytes;
  }

  static bool is_for_all(const Transfer& transfer) {
    return transfer.kind == Collective::all_gather || transfer.kind == Collective::all_reduce;
  }

  // Reads every byte from memory once, and writes past the cache.
  TYPESHARD_COLD void stream(const Call& call) {
    const Transfer& transfer = *call.transfer;
    const int members = static_cast<int>(transfer.members.size());
    meet(call);
    for (int i = 0; i < members; ++i) {
      if (i != transfer.self && (is_for_all(transfer) || reduces(transfer.kind))) continue;
      const Copy incoming = transfer.members[to_size(i)].incoming;
      const Range all{0, incoming.size()};
      deliver(call, i, incoming, transfer.kind == Collective::all_reduce ? piece_of(all, members, i) : all, true);
    }
  }

  // Streams, or else reduces into our result, a share of what comes from one member.
  [[gnu::noinline]] void deliver(const Call& call, int source, const Copy& incoming, Range share, bool streams) const {
    const Transfer& transfer = *call.transfer;
    cpu::in_parallel(share.extent, cpu::least_share_of(transfer.element_size), [&](Index begin, Index end) {
      const auto visit = [&](Index from, Index to, Index count) {
        if (streams) return stream_run(call, source, from, to, count);
        call.combine(call.result + to * transfer.element_size, posted_->data.begin(),
                     static_cast<int>(transfer.members.size()), from, count);
      };
      for_each_run(incoming, share.offset + begin, share.offset + end, visit);
      if (streams) cpu::finish_copies_past_cache();
    });
  }

  [[gnu::noinline]] void stream_run(const Call& call, int source, Index from, Index to, Index count) const {
    const Members& members = call.transfer->members;
    const std::byte* const* posted = posted_->data.begin();
    const Index size = call.transfer->element_size;
    alignas(64) std::byte sums[stretch_bytes];
    const Index most = stretch_bytes / size;
    // Chunks end where cache lines do.
    auto skew = static_cast<Index>(reinterpret_cast<std::uintptr_t>(call.result + to * size) % 64);
    for (Index n = 0; count > 0; from += n, to += n, count -= n, skew = 0) {
      n = min(skew == 0 ? most : (stretch_bytes - skew) / size, count);
      const std::byte* values = posted[source] + from * size;
      const bool is_sum = reduces(call.transfer->kind);
      for (std::size_t i = 0; i < members.size(); ++i) {
        if (is_sum || i == to_size(source)) cpu::prefetch_next_page(posted[i] + from * size, n * size);
      }
      if (is_sum) {
        call.combine(sums, posted, static_cast<int>(members.size()), from, n);
        values = sums;
      }
      cpu::copy_past_cache(values, call.result + to * size, n * size);
      for (std::size_t i = 0; is_for_all(*call.transfer) && i < members.size(); ++i) {
        const int peer = members.rank(i);
        if (peer == rank_) continue;
        cpu::copy_past_cache(values, world_.slot(peer).call_of(stamp_).result + to * size, n * size);
      }
    }
  }

  // Two members read no more by each reducing everything, which saves a round.
  static bool is_reduced_in_shares(const Transfer& transfer) {
    return transfer.kind == Collective::all_reduce && transfer.members.size() > 2;
  }

  void reduce(const Call& call) {
    const Transfer& transfer = *call.transfer;
    const Index size = transfer.element_size;
    const int members = static_cast<int>(transfer.members.size());
    const Range all{0, transfer.own().needed.count};
    const bool in_shares = is_reduced_in_shares(transfer);
    const Range share = in_shares ? piece_of(all, members, transfer.self) : all;
    meet(call);
    deliver(call, transfer.self, transfer.own().incoming, share, false);
    if (!in_shares) return;
    release(call, false);
    post(call, call.result);
    meet(call);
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
    stamp_ = mix(id, ++groups_[g].rounds);
    data_ = data;

    turn_ ^= 1U;
    ThreadWorld::Post& own = world_.slot(rank_).posts[turn_];
    own.signature = call.signature;
    own.data = data;
    own.lineage = call.lineage;
    world_.slot(rank_).calls[turn_] = &call;
    own.stamp.store(stamp_);
    world_.notify();
  }

  const ThreadWorld::Slot& await_post(const Call& call, int peer) {
    const ThreadWorld::Slot& slot = world_.slot(peer);
    world_.await(rank_, {&slot.posts[0].stamp, stamp_, peer, &call, &slot.posts[1].stamp});
    return slot;
  }

  // In a large group a rank has the room only while it copies, so that thousands that wait do not all hold it.
  TYPESHARD_COLD void make_room(const Call& call) {
    const Members& members = call.transfer->members;
    for (std::size_t i = 0; i < members.size() && members.is_computed(); ++i) await_post(call, members.rank(i));
    posted_ = Ref<Posted>(new Posted(members.size()));
  }

  // Waits for every member's post, and leaves us free to use what they posted.
  void meet(const Call& call) {
    const Members& members = call.transfer->members;
    if (members.is_computed() || !posted_ || posted_->data.size() < members.size()) make_room(call);
    const Posted& posted = *posted_;
    bool agreed = true;
    LineageSum lineage = call.lineage;
    for (std::size_t i = 0; i < members.size(); ++i) {
      const int peer = members.rank(i);
      posted.data[i] = data_;
      if (peer == rank_) continue;
      const ThreadWorld::Slot& slot = await_post(call, peer);
      const std::size_t turn = slot.turn_of(stamp_);
      agreed = agreed && slot.posts[turn].signature == call.signature;
      lineage += slot.posts[turn].lineage;
      posted.data[i] = slot.posts[turn].data;
      posted.turns[i] = static_cast<std::byte>(turn);
    }
    // Either a failing peer sees this flag and waits for us, or we see its failure.
    world_.slot(rank_).reading.store(true);
    world_.throw_if_failed();
    if (!agreed || !lineage.agrees()) report_disagreement(members);
  }

  // A rank that lends its source does not wait to be released, which makes its collective a single hop.
  [[gnu::noinline]] void release(const Call& call, bool lends) {
    const Transfer& transfer = *call.transfer;
    ThreadWorld::Slot& own = world_.slot(rank_);
    own.reading.store(false, std::memory_order_release);
    for (std::size_t i = 0; i < transfer.members.size(); ++i) {
      const int peer = transfer.members.rank(i);
      if (peer == rank_) continue;
      world_.slot(peer).releases[static_cast<std::size_t>(posted_->turns[i])].fetch_add(1);
      ++releases_[turn_];
    }
    if (transfer.members.is_computed()) posted_ = {};
    world_.notify();
    // Peers that have come to this round have finished with the last.
    if (!lends || lent_to_ != transfer.group) end_loan(turn_ ^ 1U);
    if (lends) {
      lent_to_ = transfer.group;
      is_lending_ = true;
      return;
    }
    world_.await(rank_, {&own.releases[turn_], releases_[turn_], -1, &call});
    // The peers have finished with our posts. Taking them out of their caches now lets the next one out sooner.
    prefetch_for_writing(own.posts);
  }

  [[gnu::noinline]] void end_loan(std::size_t turn) {
    if (!is_lending_) return;
    is_lending_ = false;
    world_.await(rank_, {&world_.slot(rank_).releases[turn], releases_[turn]});
  }

  [[noreturn]] TYPESHARD_COLD void report_disagreement(const Members& members) {
    Index ranks = 0;
    for (const Member& member : members) ranks = max(ranks, member.rank + 1);
    const FixedArray<std::string> doing(to_size(ranks));
    for (const Member& member : members)
      append(doing[to_size(member.rank)], {describe(world_.slot(member.rank).call_of(stamp_))});
    throw Error(list_ranks(disagreement_text, doing.begin(), doing.size()));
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
  // Which of our posts is the latest, and how often each must have been released.
  std::size_t turn_ = 0;
  Digest releases_[2] = {};
  // Whether peers may still be reading the source of the last finished round, and their group.
  bool is_lending_ = false;
  Digest lent_to_ = 0;
  Ref<Posted> posted_;
};

}  // namespace typeshard::detail
