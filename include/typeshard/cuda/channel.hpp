// How the hosts of a group talk before their devices do: through the launch's transport of host memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "typeshard/transport/transport.hpp"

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
struct Occasion {
  Digest signature;
  Site site;
  const Call* call = nullptr;
};

inline Occasion occasion_of(const Call& call) { return {call.signature, call.site, &call}; }

// Every exchange is a collective of the host's transport, which reports ranks that disagree, fail or never come.
// It waits for other hosts, never for a device.
class Channel {
 public:
  using Word = std::uint64_t;

  explicit Channel(std::unique_ptr<Transport> host) : host_(std::move(host)) {}

  Transport& host() const { return *host_; }

  // Every member's words, in order.
  std::vector<Word> all_gather(const Group& group, std::span<const Word> own, const Occasion& occasion) {
    std::vector<Word> all(own.size() * group.ranks.size());
    run(gathering(group, static_cast<Index>(own.size())), own.data(), all.data(), occasion);
    return all;
  }

  // An equal share of `sent` goes to each member.
  std::vector<Word> all_to_all(const Group& group, std::span<const Word> sent, const Occasion& occasion) {
    std::vector<Word> received(sent.size());
    run(make_transfer(group, Collective::all_to_all, static_cast<Index>(sent.size())), sent.data(), received.data(),
        occasion);
    return received;
  }

  void meet(const Group& group, const Occasion& occasion) {
    const Word nothing[1] = {};
    all_gather(group, nothing, occasion);
  }

 private:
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

  const Transfer& gathering(const Group& group, Index words) {
    Transfer& transfer = gatherings_[mix_index(group.digest, words)];
    if (transfer.members.empty()) transfer = make_transfer(group, Collective::all_gather, words);
    return transfer;
  }

  void run(const Transfer& transfer, const Word* source, Word* result, const Occasion& occasion) {
    const Call call{&transfer,    reinterpret_cast<const std::byte*>(source),  reinterpret_cast<std::byte*>(result),
                    nullptr,      mix(transfer.signature, occasion.signature), occasion.site,
                    occasion.call};
    host_->wait(host_->start(call, Overlap::none));
  }

  std::unique_ptr<Transport> host_;
  std::map<Digest, Transfer> gatherings_;
};

}  // namespace typeshard::detail::gpu
