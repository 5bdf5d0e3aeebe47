// The interface through which a rank's data reaches other ranks, whatever carries it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>

#include "typeshard/comm/divergence.hpp"
#include "typeshard/comm/transfer.hpp"
#include "typeshard/core/device.hpp"
#include "typeshard/core/error.hpp"
#include "typeshard/core/hash.hpp"
#include "typeshard/core/ref.hpp"

namespace typeshard::detail {

// Each member of a collective gives a term, made from how its tensor was computed. They agree if either sum is 0.
// Comparing for equality would not do, since some data is common to only part of the members.
struct LineageSum {
  std::uint32_t by_line = 0;
  std::uint32_t by_order = 0;

  void operator+=(const LineageSum& term) {
    by_line += term.by_line;
    by_order += term.by_order;
  }
  bool agrees() const { return by_line == 0 || by_order == 0; }
};

// The operations that led to a rank's tensors. Any thread may ask.
struct AncestorList : Erased {
  virtual void append_to(std::string& list, Index last, const Transfer& transfer) const = 0;
};

// Source and result are dense, hold `own().held` and `own().needed`, and do not overlap.
struct Call {
  const Transfer* transfer = nullptr;
  const std::byte* source = nullptr;
  std::byte* result = nullptr;
  Combine combine = nullptr;
  // What the members must agree on: the transfer's signature, and the purpose that it serves.
  Digest signature = 0;
  CallSite site{};
  // Where a device's transport only keeps its ranks in step with this call: the one that messages should name.
  const Call* serves = nullptr;
  // Holds `Transport::scratch_bytes`, and lives as long as the other buffers.
  std::byte* workspace = nullptr;
  // The source stays as it is until `Transport::settle` or the next collective returns, so peers may go on reading it.
  bool lends_source = false;
  LineageSum lineage{};
  // Null if the call is about no tensor of a user's.
  const AncestorList* ancestors = nullptr;
  Index last_ancestor = 0;
};

// For `list_ranks`, which reads the ancestors at its end.
TYPESHARD_COLD inline std::string describe(const Call& call) {
  if (call.serves != nullptr) return describe(*call.serves);
  const Transfer& t = *call.transfer;
  std::string text = join({"called ", call.site.operation, " at ", call.site.where.file, ":", call.site.where.line,
                           ": ", name_of(t.kind), " over ", describe_axes(t.axes, t.from_names), " of ",
                           describe(t.from, t.from_names), " to ", describe_placements(t.to, t.to_names)});
  if (call.ancestors != nullptr) call.ancestors->append_to(text, call.last_ancestor, t);
  return text;
}

// The words of the failures that every transport reports. They are arrays so that their addresses can be compared: a
// literal may have another in each translation unit.
inline constexpr char disagreement_text[] =
    "typeshard: ranks disagree on a collective; every rank of a group must make the same calls, in the same order";
inline constexpr char absence_text[] =
    "typeshard: a collective cannot finish, because a rank will never join it; every rank of a group must make the "
    "same calls, in the same order";
inline constexpr char timeout_text[] =
    "typeshard: a collective timed out; if the wait was legitimate, raise LaunchOptions::timeout or TYPESHARD_TIMEOUT";

// A null text leaves its rank out, and ranks that have the same share a line. Uses them up, and returns how many
// differ.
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

// The message of a failure, from what each rank is doing, which it uses up. An empty text leaves the rank out.
TYPESHARD_COLD inline std::string list_ranks(const char* heading, std::string* doing, std::size_t ranks) {
  Divergence divergence(doing, ranks);
  const FixedArray<const char*> texts(ranks);
  for (std::size_t rank = 0; rank < ranks; ++rank) texts[rank] = doing[rank].empty() ? nullptr : doing[rank].c_str();
  std::string out = join({heading});
  const int calls = append_ranks(out, " ", texts);
  bool is_found = false;
  for (std::size_t rank = 0; rank < ranks; ++rank) {
    texts[rank] = divergence.first_in(doing[rank]);
    is_found = is_found || texts[rank] != nullptr;
  }
  if (heading != disagreement_text || (calls > 1 && !is_found)) return out;
  append(out, {"\n  ranks must also apply the same operations to the same tensors, with the same scalars, keys, sizes, "
               "and replicated or distributed data"});
  append_ranks(out, " first differed in", texts);
  if (divergence.is_cut_short() || !is_found) {
    append(out, {"\n  TYPESHARD_CHECK=1 stops at the very line where they first differ"});
  }
  return out;
}

// Counts a rank's started collectives. 0 is one that needs no waiting for.
using Ticket = std::uint64_t;

enum class Overlap : std::uint8_t { none, with_compute };

// One rank's end. Its collectives run in the order started, after the work already on its device's queue.
class Transport {
 public:
  virtual ~Transport() = default;

  // The transfer and both buffers stay alive until the ticket has been waited for.
  virtual Ticket start(const Call& call, Overlap overlap) = 0;
  // Work queued after this sees the result, and may reuse the source: no peer reads it any more, unless it was lent.
  virtual void wait(Ticket ticket) = 0;
  // Returns once no peer reads a source that was lent. They are sure to finish, or to fail.
  virtual void settle() noexcept {}

  // Device memory in which to pack what a transfer sends and receives.
  virtual Index scratch_bytes(const Transfer& /*transfer*/) { return 0; }
  // Throws if another rank is known to have failed, so that a wait for a device can give up.
  virtual void poll() {}
  // The rank's function has returned: completes its work, and throws what went wrong with it.
  virtual void finish() {}
};

}  // namespace typeshard::detail
