// The interface through which a rank's data reaches other ranks, whatever carries it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "typeshard/core/device.hpp"
#include "typeshard/core/error.hpp"
#include "typeshard/core/hash.hpp"
#include "typeshard/transport/transfer.hpp"

namespace typeshard::detail {

// Source and result are dense, hold `own().held` and `own().needed`, and do not overlap.
struct Call {
  const Transfer* transfer = nullptr;
  const std::byte* source = nullptr;
  std::byte* result = nullptr;
  Combine combine = nullptr;
  // What the members must agree on: the transfer's signature, and the purpose that it serves.
  Digest signature = 0;
  Site site{};
  // Where a device's transport only keeps its ranks in step with this call: the one that messages should name.
  const Call* serves = nullptr;
  // Holds `Transport::scratch_bytes`, and lives as long as the other buffers.
  std::byte* scratch = nullptr;
  // The source stays as it is until `Transport::settle` or the next collective returns, so peers may go on reading it.
  bool lends_source = false;
};

TYPESHARD_LEAN_COLD inline std::string describe(const Call& call) {
  if (call.serves != nullptr) return describe(*call.serves);
  const Transfer& t = *call.transfer;
  return join({"called ", call.site.operation, " at ", call.site.where.file, ":", call.site.where.line, ": ",
               name_of(t.kind), " over ", describe_axes(t.axes, t.from_names), " of ", describe(t.from, t.from_names),
               " to ", describe_placements(t.to, t.to_names)});
}

// What each rank is doing, which it uses up; an empty text leaves the rank out. Ranks that do the same share a line.
TYPESHARD_LEAN_COLD inline std::string list_ranks(const char* heading, std::string* doing, std::size_t ranks) {
  std::string out = join({heading});
  for (std::size_t first = 0; first < ranks; ++first) {
    if (doing[first].empty()) continue;
    append(out, {"\n  rank ", static_cast<Index>(first)});
    for (std::size_t other = first + 1; other < ranks; ++other) {
      if (doing[other] != doing[first]) continue;
      append(out, {", rank ", static_cast<Index>(other)});
      doing[other].clear();
    }
    append(out, {" ", doing[first]});
  }
  return out;
}

// The words of the failures that every transport reports.
inline constexpr const char* disagreement_text =
    "typeshard: ranks disagree on a collective; every rank of a group must make the same calls, in the same order";
inline constexpr const char* absence_text =
    "typeshard: a collective cannot finish, because a rank will never join it; every rank of a group must make the "
    "same calls, in the same order";
inline constexpr const char* timeout_text =
    "typeshard: a collective timed out; if the wait was legitimate, raise LaunchOptions::timeout or TYPESHARD_TIMEOUT";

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
