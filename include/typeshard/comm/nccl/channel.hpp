// How the hosts of a group talk before their devices do: through the launch's transport of host memory.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "typeshard/comm/transport.hpp"

namespace typeshard::detail::gpu {

// Ranks of the launch, in order, and our place among them.
struct Group {
  std::vector<int> ranks;
  int self = 0;
  Digest digest = 0;

  void add(int rank) {
    ranks.push_back(rank);
    digest = mix_index(digest, rank);
  }
};

inline Group group_of(const Transfer& transfer) {
  Group group{{}, transfer.self};
  for (const Member& member : transfer.members) group.add(member.rank);
  return group;
}

// The ranks of the launch's mesh that differ from `rank` only along `axes`.
inline Group group_along(const Layout& mesh, Mask axes, int rank) {
  const Coordinate at = coordinate_of(mesh.size, mesh.axes, rank);
  Group group{{}, static_cast<int>(index_in_group(mesh, axes, at))};
  for (Index i = 0; i < group_size(mesh, axes); ++i) {
    group.add(static_cast<int>(index_in_group(mesh, ~Mask{0}, group_member(mesh, axes, at, i))));
  }
  return group;
}

// Why the hosts talk: members must give one signature, and a failure names the call.
struct CallTag {
  Digest signature;
  CallSite site;
  const Call* call = nullptr;
};

inline CallTag occasion_of(const Call& call) { return {call.signature, call.site, &call}; }

// A collective, or all those of a graph in one group, for the hosts to compare at any later time.
struct Comparison {
  // Also keeps the call's transfer alive.
  std::shared_ptr<const Group> group;
  Call call;
  Digest signature;

  CallTag occasion() const { return {signature, call.site, &call}; }
};

// Every exchange is a collective of the host's transport, which reports ranks that disagree, fail or never come.
// It waits for other hosts, never for a device.
class Channel final : public Transport {
 public:
  using Word = std::uint64_t;

  explicit Channel(std::unique_ptr<Transport> host) : host_(std::move(host)) {}

  Ticket start(const Call& call, Overlap overlap) override {
    Ticket ticket = 0;
    noting_failure([&] { ticket = host_->start(call, overlap); });
    return ticket;
  }

  void wait(Ticket ticket) override {
    noting_failure([&] { host_->wait(ticket); });
  }

  void poll() override {
    noting_failure([&] { host_->poll(); });
  }

  void finish() override { host_->finish(); }

  // Whether the rank has been told of a failure. One in the background may be known to nobody yet.
  bool has_thrown() const { return has_thrown_; }

  // For another thread, which may only poll it.
  Transport& host() const { return *host_; }

  // Like `meet`, on the thread that the host's transport keeps for overlapped collectives. It does them in order, so
  // a comparison that has ended vouches for all that any member started before it, in whatever group.
  void start_comparison(Comparison comparison) {
    if (started_.size() == max_started) {
      wait(started_.front().ticket);
      started_.pop_front();
    }
    Gathering& gathering = gathering_of(*comparison.group, 1);
    Started& entry = started_.emplace_back(Started{std::move(comparison)});
    const Call call = call_for(gathering.transfer, &nothing_, gathering.unread.data(), entry.comparison.occasion());
    entry.ticket = start(call, Overlap::with_compute);
    if (entry.ticket == 0) started_.clear();
  }

  void await_comparisons() {
    if (started_.empty()) return;
    wait(started_.back().ticket);
    started_.clear();
  }

  // Every member's words, in order.
  std::vector<Word> all_gather(const Group& group, std::span<const Word> own, const CallTag& occasion) {
    std::vector<Word> all(own.size() * group.ranks.size());
    run(gathering_of(group, static_cast<Index>(own.size())).transfer, own.data(), all.data(), occasion);
    return all;
  }

  // An equal share of `sent` goes to each member.
  std::vector<Word> all_to_all(const Group& group, std::span<const Word> sent, const CallTag& occasion) {
    std::vector<Word> received(sent.size());
    run(make_transfer(group, Collective::all_to_all, static_cast<Index>(sent.size())), sent.data(), received.data(),
        occasion);
    return received;
  }

  void meet(const Group& group, const CallTag& occasion) { all_gather(group, {&nothing_, 1}, occasion); }

 private:
  struct Gathering {
    Transfer transfer;
    // The result of every started comparison.
    std::vector<Word> unread;
  };

  struct Started {
    Comparison comparison;
    Ticket ticket = 0;
  };

  // How far a rank may run ahead of its peers: about as far as CUDA's launch queue lets it.
  static constexpr std::size_t max_started = 1024;

  template <std::invocable Action>
  void noting_failure(Action action) {
    try {
      action();
    } catch (...) {
      has_thrown_ = true;
      throw;
    }
  }

  // Of a matrix in which each member holds one row.
  static Transfer make_transfer(const Group& group, Collective kind, Index words) {
    const auto members = static_cast<Index>(group.ranks.size());
    const Index share = kind == Collective::all_gather ? words : words / members;
    Transfer transfer{kind, sizeof(Word), {}, group.self, group.digest};
    transfer.signature = mix_index(mix_index(group.digest, static_cast<Index>(kind)), words);
    transfer.from = transfer.to = Layout{DType::u64, 2, 0, {members, words}};
    for (Index i = 0; i < members; ++i) {
      const Box needed{2, members * share, {0, kind == Collective::all_gather ? 0 : i * share}, {members, share}};
      transfer.members.push_back({group.ranks[to_size(i)], Box{2, words, {i, 0}, {1, words}}, needed, {}});
    }
    for (Member& member : transfer.members) member.incoming = copy_between(member.held, transfer.own().needed);
    return transfer;
  }

  Gathering& gathering_of(const Group& group, Index words) {
    Gathering& gathering = gatherings_[mix_index(group.digest, words)];
    if (gathering.unread.empty()) {
      gathering = {make_transfer(group, Collective::all_gather, words), std::vector<Word>(group.ranks.size())};
    }
    return gathering;
  }

  // Starts as the call that it serves, so that the transport compares all else that members must agree on in that.
  static Call call_for(const Transfer& transfer, const Word* source, Word* result, const CallTag& occasion) {
    Call call = occasion.call != nullptr ? *occasion.call : Call{};
    call.transfer = &transfer;
    call.source = reinterpret_cast<const std::byte*>(source);
    call.result = reinterpret_cast<std::byte*>(result);
    call.signature = mix(transfer.signature, occasion.signature);
    call.site = occasion.site;
    call.serves = occasion.call;
    call.lends_source = false;
    return call;
  }

  void run(const Transfer& transfer, const Word* source, Word* result, const CallTag& occasion) {
    await_comparisons();
    wait(start(call_for(transfer, source, result, occasion), Overlap::none));
  }

  Word nothing_ = 0;
  std::map<Digest, Gathering> gatherings_;
  std::deque<Started> started_;
  bool has_thrown_ = false;
  // Last, so that its thread stops before what it reads goes.
  std::unique_ptr<Transport> host_;
};

}  // namespace typeshard::detail::gpu
