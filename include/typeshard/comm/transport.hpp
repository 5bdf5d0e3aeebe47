// The interface between a rank and its communication back end.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>
#include <vector>

#include "typeshard/comm/divergence.hpp"
#include "typeshard/comm/transfer.hpp"
#include "typeshard/core/device.hpp"
#include "typeshard/core/error.hpp"
#include "typeshard/core/hash.hpp"
#include "typeshard/core/ref.hpp"

namespace typeshard::detail {

// Each member of a collective contributes an addend derived from how its tensor was computed. The members agree if
// either sum is 0. Comparing for equality would not do, since some data is common to only part of the members.
struct LineageSum {
  std::uint32_t by_line = 0;
  std::uint32_t by_order = 0;

  void operator+=(const LineageSum& term) {
    by_line += term.by_line;
    by_order += term.by_order;
  }
  bool agrees() const { return by_line == 0 || by_order == 0; }
};

// The operations that led to a rank's tensors. Thread-safe.
struct AncestorList : Erased {
  virtual void append_to(std::string& list, Index last, const Transfer& transfer) const = 0;
};

// One rank's collective. Source and result are disjoint, and hold `own().held` and `own().needed`.
struct Call {
  const Transfer* transfer = nullptr;
  const std::byte* source = nullptr;
  std::byte* result = nullptr;
  Combine combine = nullptr;
  // What the members must agree on: the transfer's signature, and the purpose that it serves.
  Digest signature = 0;
  CallSite site{};
  // If this host-side call only synchronises ranks for a device collective: that collective, which messages name.
  const Call* on_behalf_of = nullptr;
  // Holds `Transport::scratch_bytes`, and lives as long as the other buffers.
  std::byte* workspace = nullptr;
  // Deferred release: the source stays unchanged until `Transport::await_peer_reads` or the next collective returns, so
  // this rank may return while peers are still reading it.
  bool defers_release = false;
  LineageSum lineage{};
  // Null if the call involves no user tensor.
  const AncestorList* ancestors = nullptr;
  Index last_ancestor = 0;
  // Null for a dense buffer. Only a call on host memory that reduces nothing has strides. Each rank's may differ.
  const Strides* source_strides = nullptr;
  const Strides* result_strides = nullptr;
  // It runs beside a GEMM on every member, so the cores have little time for it. The signature says so too.
  bool overlaps_product = false;

  bool is_strided() const { return source_strides != nullptr || result_strides != nullptr; }

  // From a member's source, which has these strides, into our result.
  Copy incoming(const Member& member, const Strides* strides = nullptr) const {
    if (strides == nullptr && result_strides == nullptr) return member.incoming;
    return copy_between(member.held, transfer->own().needed, strides, result_strides);
  }

  Copy local_copy() const { return incoming(transfer->own(), source_strides); }

  // Neighbours have no group over which to add up lineages, so each pair compares theirs.
  bool matches(const LineageSum& neighbor) const {
    return lineage.by_line == neighbor.by_line || lineage.by_order == neighbor.by_order;
  }
};

// The call as an error message shows it, followed by the ancestors that `list_ranks` parses.
TYPESHARD_COLD inline std::string describe(const Call& call) {
  if (call.on_behalf_of != nullptr) return describe(*call.on_behalf_of);
  const Transfer& t = *call.transfer;
  std::string text = join({"called ", call.site.operation, " at ", call.site.where.file, ":", call.site.where.line,
                           ": ", name_of(t.kind), " over ", describe_axes(t.axes, t.from_names), " of ",
                           describe(t.from, t.from_names), " to ", describe_placements(t.to, t.to_names)});
  if (t.messages() != nullptr) text += t.messages()->arguments;
  if (call.ancestors != nullptr) call.ancestors->append_to(text, call.last_ancestor, t);
  return text;
}

// The error messages common to all transports. They are arrays so that their addresses can be compared: a literal's
// address may differ between translation units.
inline constexpr char disagreement_text[] =
    "typeshard: ranks disagree on a collective; every rank of a group must make the same calls, in the same order";
inline constexpr char absence_text[] =
    "typeshard: a collective cannot finish, because a rank will never join it; every rank of a group must make the "
    "same calls, in the same order";
inline constexpr char timeout_text[] =
    "typeshard: a collective timed out; if the wait was legitimate, raise LaunchOptions::timeout or TYPESHARD_TIMEOUT";

// Appends a line for each distinct text, naming the ranks that have it; skips null texts. Overwrites `texts`, and
// returns the number of lines.
TYPESHARD_COLD inline int append_ranks(std::string& out, const char* verb, const FixedArray<const char*>& texts) {
  int lines = 0;
  for (std::size_t first = 0; first < texts.size(); ++first) {
    if (texts[first] == nullptr) continue;
    append(out, {"\n  rank ", static_cast<Index>(first)});
    for (std::size_t other = first + 1; other < texts.size(); ++other) {
      if (texts[other] == nullptr || std::strcmp(texts[other], texts[first]) != 0) continue;
      append(out, {", rank ", static_cast<Index>(other)});
      texts[other] = nullptr;
    }
    append(out, {verb, texts[first]});
    ++lines;
  }
  return lines;
}

// Builds an error message from each rank's status, skipping empty ones. Overwrites `statuses`.
TYPESHARD_COLD inline std::string list_ranks(const char* heading, std::string* statuses, std::size_t ranks) {
  Divergence divergence(statuses, ranks);
  const FixedArray<const char*> texts(ranks);
  for (std::size_t rank = 0; rank < ranks; ++rank)
    texts[rank] = statuses[rank].empty() ? nullptr : statuses[rank].c_str();
  std::string out = join({heading});
  const int calls = append_ranks(out, " ", texts);
  bool is_found = false;
  for (std::size_t rank = 0; rank < ranks; ++rank) {
    texts[rank] = divergence.first_in(statuses[rank]);
    is_found = is_found || texts[rank] != nullptr;
  }
  if (heading != disagreement_text || (calls > 1 && !is_found)) return out;
  append(out, {"\n  ranks must also apply the same operations to the same tensors, with the same scalars, keys, sizes, "
               "and replicated or distributed data"});
  append_ranks(out, " first differed in", texts);
  if (divergence.is_truncated() || !is_found) {
    append(out, {"\n  TYPESHARD_CHECK=1 stops at the very line where they first differ"});
  }
  return out;
}

// The sequence number of an asynchronous collective on its rank. 0 needs no wait.
using Ticket = std::uint64_t;

enum class Overlap : std::uint8_t { none, with_compute };

// The smallest chunk of a product that is worth a collective and a GEMM of its own. 0 rows: none is.
struct ChunkSize {
  Index rows = 0;
  Index bytes = 1;
};

// On a CPU, a GEMM of 128 rows spends about a tenth of its time packing the weight.
inline constexpr ChunkSize cpu_chunk_size{128, Index{128} << 10};
// An estimate: enough rows for a wave of tiles on every SM, and enough bytes for NCCL to near the link's speed.
inline constexpr ChunkSize gpu_chunk_size{1024, Index{4} << 20};

// The process groups along `axes` of every copy of a mesh.
struct ProcessGroups {
  const Layout& grid;
  const std::vector<int>& order;
  Digest mesh;
  Mask axes;

  // Whether any has members on two hosts.
  template <std::invocable<int> HostOf>
  bool span_hosts(HostOf host_of) const {
    const Index size = group_size(grid, ~Mask{0});
    for (Index i = 0; i < static_cast<Index>(order.size()); ++i) {
      const Coordinate first = group_member(grid, axes, coordinate_of(grid.size, grid.axes, i % size), 0);
      const Index leader = i - i % size + index_in_group(grid, ~Mask{0}, first);
      if (host_of(order[to_size(i)]) != host_of(order[to_size(leader)])) return true;
    }
    return false;
  }
};

// One rank's endpoint. Its collectives run in the order started, after the work already on its device's queue.
class Transport {
 public:
  virtual ~Transport() = default;

  // The transfer and both buffers stay alive until the ticket has been waited for.
  virtual Ticket start(const Call& call, Overlap overlap) = 0;
  // Work queued after this sees the result, and may reuse the source unless the call has `defers_release`.
  virtual void wait(Ticket ticket) = 0;

  // For destructors. An error is not lost: the next collective throws it again.
  TYPESHARD_COLD void wait_noexcept(Ticket ticket) noexcept {
    try {
      wait(ticket);
    } catch (...) {  // NOLINT(bugprone-empty-catch)
    }
  }

  // Returns once no peer reads a source whose release was deferred. The peers are sure to finish, or to fail.
  virtual void await_peer_reads() noexcept {}

  // The same on every rank of the launch, so that replicas round alike. Where the cores themselves copy the bytes, as
  // in shared memory, overlap hides nothing.
  virtual ChunkSize chunk_size(const ProcessGroups& /*groups*/) { return {}; }

  // The bytes of device workspace in which to pack what a transfer sends and receives.
  virtual Index scratch_bytes(const Transfer& /*transfer*/) { return 0; }
  // Throws if another rank is known to have failed, so that a wait for a device can give up.
  virtual void poll() {}
  // Called when the rank's function has returned: completes outstanding work, and throws its errors.
  virtual void finish() {}
};

}  // namespace typeshard::detail
