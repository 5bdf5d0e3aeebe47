// Host-side collectives between GPU ranks, for bootstrap and consistency checks, over the launch's host transport.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "typeshard/comm/transport.hpp"

namespace typeshard::detail::gpu {

// Global ranks, in order, and this rank's index among them.
struct ProcessGroup {
  std::vector<int> ranks;
  int self = 0;
  Digest digest = 0;

  void add(int rank) {
    ranks.push_back(rank);
    digest = mix_index(digest, rank);
  }
};

inline ProcessGroup group_of(const Transfer& transfer) {
  ProcessGroup group{{}, transfer.self};
  for (const Member& member : transfer.members) group.add(member.rank);
  return group;
}

// The ranks of the launch's mesh that differ from `rank` only along `axes`.
inline ProcessGroup group_along(const Layout& mesh, Mask axes, int rank) {
  const Coordinate at = coordinate_of(mesh.size, mesh.axes, rank);
  ProcessGroup group{{}, static_cast<int>(index_in_group(mesh, axes, at))};
  for (Index i = 0; i < group_size(mesh, axes); ++i) {
    group.add(static_cast<int>(index_in_group(mesh, ~Mask{0}, group_member(mesh, axes, at, i))));
  }
  return group;
}

// Identifies a host-side collective: all members must give the same signature, and an error names the call.
struct CallTag {
  Digest signature;
  CallSite site;
  const Call* call = nullptr;
};

inline CallTag tag_of(const Call& call) { return {call.signature, call.site, &call}; }

// A consistency check that the hosts can run later, of one collective or of all that a CUDA graph has in one group.
struct Comparison {
  // Also keeps the call's transfer alive.
  std::shared_ptr<const ProcessGroup> group;
  Call call;
  Digest signature;

  CallTag tag() const { return {signature, call.site, &call}; }
};

// Every exchange is a collective of the host transport, which reports ranks that disagree, fail or never arrive. Waits
// for other hosts, never for a device.
class HostChannel final : public Transport {
 public:
  using Word = std::uint64_t;

  explicit HostChannel(std::unique_ptr<Transport> host) : host_(std::move(host)) {}

  Ticket start(const Call& call, Overlap overlap) override {
    return record_if_throws([&] { return host_->start(call, overlap); });
  }

  void wait(Ticket ticket) override {
    record_if_throws([&] { host_->wait(ticket); });
  }

  void poll() override {
    record_if_throws([&] { host_->poll(); });
  }

  void finish() override { host_->finish(); }

  // Whether a call on this channel has thrown. A background comparison may have failed without that.
  bool has_thrown() const { return has_thrown_; }

  // For another thread, which may only call `poll`.
  Transport& host() const { return *host_; }

  // Like `barrier`, but on the host transport's worker thread. The worker runs calls in order, so a finished comparison
  // implies that all that any member started before it have passed, in whatever group.
  void start_comparison(Comparison comparison) {
    if (started_.size() == max_started) {
      wait(started_.front().ticket);
      started_.pop_front();
    }
    CachedAllGather& cached = cached_all_gather(*comparison.group, 1);
    Started& entry = started_.emplace_back(Started{std::move(comparison)});
    const Call call = call_for(cached.transfer, &dummy_, cached.discarded.data(), entry.comparison.tag());
    entry.ticket = start(call, Overlap::with_compute);
    if (entry.ticket == 0) started_.clear();
  }

  void await_comparisons() {
    if (started_.empty()) return;
    wait(started_.back().ticket);
    started_.clear();
  }

  // Returns every member's words, in group order.
  std::vector<Word> all_gather(const ProcessGroup& group, std::span<const Word> own, const CallTag& tag) {
    std::vector<Word> all(own.size() * group.ranks.size());
    run(cached_all_gather(group, static_cast<Index>(own.size())).transfer, own.data(), all.data(), tag);
    return all;
  }

  // An equal share of `sent` goes to each member.
  std::vector<Word> all_to_all(const ProcessGroup& group, std::span<const Word> sent, const CallTag& tag) {
    std::vector<Word> received(sent.size());
    run(make_transfer(group, Collective::all_to_all, static_cast<Index>(sent.size())), sent.data(), received.data(),
        tag);
    return received;
  }

  void barrier(const ProcessGroup& group, const CallTag& tag) { all_gather(group, {&dummy_, 1}, tag); }

 private:
  struct CachedAllGather {
    Transfer transfer;
    // The result buffer of every asynchronous comparison.
    std::vector<Word> discarded;
  };

  struct Started {
    Comparison comparison;
    Ticket ticket = 0;
  };

  // How far a rank may run ahead of its peers: about as far as CUDA's launch queue lets it.
  static constexpr std::size_t max_started = 1024;

  template <std::invocable Action>
  std::invoke_result_t<Action> record_if_throws(Action action) {
    try {
      return action();
    } catch (...) {
      has_thrown_ = true;
      throw;
    }
  }

  // A transfer of a matrix in which each member holds one row.
  static Transfer make_transfer(const ProcessGroup& group, Collective kind, Index words) {
    const auto members = static_cast<Index>(group.ranks.size());
    const Index share = kind == Collective::all_gather ? words : words / members;
    const auto needed_by = [&](Index i) {
      return Box{2, members * share, {0, kind == Collective::all_gather ? 0 : i * share}, {members, share}};
    };
    std::vector<Member> list;
    for (Index i = 0; i < members; ++i) {
      const Box held{2, words, {i, 0}, {1, words}};
      list.push_back({group.ranks[to_size(i)], held, needed_by(i), copy_between(held, needed_by(group.self))});
    }
    Transfer transfer{kind, sizeof(Word), std::move(list), group.self, group.digest};
    transfer.signature = mix_index(mix_index(group.digest, static_cast<Index>(kind)), words);
    transfer.from = transfer.to = Layout{DType::u64, 2, 0, {members, words}};
    return transfer;
  }

  CachedAllGather& cached_all_gather(const ProcessGroup& group, Index words) {
    CachedAllGather& cached = all_gathers_[mix_index(group.digest, words)];
    if (cached.discarded.empty()) {
      cached = {make_transfer(group, Collective::all_gather, words), std::vector<Word>(group.ranks.size())};
    }
    return cached;
  }

  // Starts from a copy of the tagged call, so that the host transport also compares that call's lineage.
  static Call call_for(const Transfer& transfer, const Word* source, Word* result, const CallTag& tag) {
    Call call = tag.call != nullptr ? *tag.call : Call{};
    call.transfer = &transfer;
    call.source = reinterpret_cast<const std::byte*>(source);
    call.result = reinterpret_cast<std::byte*>(result);
    call.signature = mix(transfer.signature, tag.signature);
    call.site = tag.site;
    call.on_behalf_of = tag.call;
    call.defers_release = false;
    return call;
  }

  void run(const Transfer& transfer, const Word* source, Word* result, const CallTag& tag) {
    await_comparisons();
    wait(start(call_for(transfer, source, result, tag), Overlap::none));
  }

  Word dummy_ = 0;
  std::map<Digest, CachedAllGather> all_gathers_;
  std::deque<Started> started_;
  bool has_thrown_ = false;
  // Last, so that its worker thread stops before the members that it reads are destroyed.
  std::unique_ptr<Transport> host_;
};

}  // namespace typeshard::detail::gpu
